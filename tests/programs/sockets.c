/* Each rank keeps a step's number unread in its sockets until the next step, and has listeners and an
 * inotify watch. Rank 0 prints its steps until the file "go" is there. */
#include <arpa/inet.h>
#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/inotify.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include "common.h"

static int listening(const void *address, socklen_t len)
{
    int made = socket(*(const sa_family_t *)address, SOCK_STREAM, 0);
    CHECK(bind(made, address, len) == 0 && listen(made, 4) == 0);
    return made;
}

static void join(int listener, const void *address, socklen_t len, int ends[2])
{
    ends[0] = socket(*(const sa_family_t *)address, SOCK_STREAM, 0);
    CHECK(connect(ends[0], address, len) == 0 && (ends[1] = accept(listener, NULL, NULL)) >= 0);
}

static void put(int socket, long value)
{
    CHECK(write(socket, &value, sizeof value) == sizeof value);
}

static long take(int socket)
{
    long value = -1;
    CHECK(read(socket, &value, sizeof value) == sizeof value);
    return value;
}

int main(void)
{
    begin();
    struct sockaddr_un door = {.sun_family = AF_UNIX};
    struct sockaddr_in port = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    char inbox[32], letter[48];
    sprintf(door.sun_path, "door-%d", rank);
    sprintf(inbox, "inbox-%d", rank);
    sprintf(letter, "%s/letter", inbox);
    int local = listening(&door, sizeof door), remote = listening(&port, sizeof port), ends[4][2];
    CHECK(getsockname(remote, (struct sockaddr *)&port, &(socklen_t){sizeof port}) == 0);
    const int kinds[] = {SOCK_STREAM, SOCK_DGRAM, SOCK_SEQPACKET};
    for (int i = 0; i < 3; i++)
        CHECK(socketpair(AF_UNIX, kinds[i], 0, ends[i]) == 0);
    join(local, &door, sizeof door, ends[3]);
    int poller = epoll_create1(0), notifier = inotify_init();
    CHECK(mkdir(inbox, 0777) == 0);
    int watch = inotify_add_watch(notifier, inbox, IN_CREATE);
    for (int i = 0; i < 4; i++) {
        CHECK(epoll_ctl(poller, EPOLL_CTL_ADD, ends[i][1], &(struct epoll_event){.events = EPOLLIN}) == 0);
        put(ends[i][0], 0);
    }

    for (long step = 0; agree_to_go_on("go"); step++) {
        struct epoll_event ready[4];
        CHECK(epoll_wait(poller, ready, 4, -1) == 4);
        for (int i = 0; i < 4; i++) {
            CHECK(take(ends[i][1]) == step);
            put(ends[i][0], step + 1);
        }
        if (rank == 0)
            printf("step %ld\n", step);
        MPI_Barrier(WORLD);
        usleep(5000);
    }

    join(local, &door, sizeof door, ends[0]);
    join(remote, &port, sizeof port, ends[1]);
    for (int i = 0; i < 2; i++) {
        put(ends[i][0], 42);
        CHECK(take(ends[i][1]) == 42);
    }
    _Alignas(struct inotify_event) char room[256];
    const struct inotify_event *event = (const void *)room;
    CHECK(creat(letter, 0666) >= 0 && read(notifier, room, sizeof room) > 0);
    CHECK(event->wd == watch && event->mask == IN_CREATE && !strcmp(event->name, "letter"));
    MPI_Finalize();
    return 0;
}
