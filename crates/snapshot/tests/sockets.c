/* Scenes with sockets. */
#include "scene.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <stddef.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <time.h>

struct address {
    socklen_t len;
    union {
        struct sockaddr any;
        struct sockaddr_un local;
        struct sockaddr_in four;
        struct sockaddr_in6 six;
    };
};

/* A name that starts with @ is abstract, and one with / lies in this directory. Both are unique to it. */
static struct address named(const char *name)
{
    struct address address = {.local.sun_family = AF_UNIX};
    char *path = address.local.sun_path, *here = getcwd(NULL, 0);
    int len = sprintf(path, "%s%s%s", *name == '@' ? "@" : "", strchr("@/", *name) ? here : "", name);
    address.len = offsetof(struct sockaddr_un, sun_path) + len + (*name != '@');
    if (*name == '@')
        *path = 0;
    return address;
}

static struct address address_of(int socket, int is_peers)
{
    struct address address = {.len = sizeof address.local};
    assert((is_peers ? getpeername : getsockname)(socket, &address.any, &address.len) == 0);
    return address;
}

static int same(struct address one, struct address other)
{
    return one.len == other.len && !memcmp(&one.any, &other.any, one.len);
}

static struct address loopback(int family)
{
    if (family == AF_INET6)
        return (struct address){sizeof(struct sockaddr_in6), .six = {AF_INET6, .sin6_addr = in6addr_loopback}};
    return (struct address){sizeof(struct sockaddr_in), .four = {AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}}};
}

static int bound(int kind, struct address address)
{
    int made = socket(address.any.sa_family, kind, 0);
    assert(bind(made, &address.any, address.len) == 0);
    return made;
}

static int listening(int kind, struct address address)
{
    int made = bound(kind, address);
    assert(listen(made, 3) == 0);
    return made;
}

static int connect_to(int socket, struct address address)
{
    assert(connect(socket, &address.any, address.len) == 0);
    return socket;
}

static int client(int kind, struct address address)
{
    return connect_to(socket(address.any.sa_family, kind, 0), address);
}

static void pair(int kind, int ends[2])
{
    assert(socketpair(AF_UNIX, kind, 0, ends) == 0);
}

static void put(int socket, const char *text)
{
    assert(send(socket, text, strlen(text), 0) == (ssize_t)strlen(text));
}

static int gets_from(int socket, const char *text, struct address *sender)
{
    char room[64];
    sender->len = sizeof sender->local;
    ssize_t len = recvfrom(socket, room, sizeof room, 0, &sender->any, &sender->len);
    return len == (ssize_t)strlen(text) && !memcmp(room, text, len);
}

static int takes(int socket, const char *text)
{
    return gets_from(socket, text, &(struct address){0});
}

static int fails(int socket, int error)
{
    return recv(socket, (char[1]){0}, 1, MSG_DONTWAIT) < 0 && errno == error;
}

static int is_broken(int socket)
{
    return send(socket, "x", 1, MSG_NOSIGNAL) < 0 && errno == EPIPE;
}

static int are_joined(int one, int other)
{
    put(one, "there"), put(other, "back");
    return takes(other, "there") && takes(one, "back");
}

static void set(int socket, int level, int name, int value)
{
    assert(setsockopt(socket, level, name, &value, sizeof value) == 0);
}

static int option(int socket, int level, int name)
{
    int value;
    assert(getsockopt(socket, level, name, &value, &(socklen_t){sizeof value}) == 0);
    return value;
}

static void limit_time(int socket, int name, long microseconds)
{
    struct timeval limit = {microseconds / 1000000, microseconds % 1000000};
    assert(setsockopt(socket, SOL_SOCKET, name, &limit, sizeof limit) == 0);
}

static void pairs(void)
{
    int kinds[] = {SOCK_STREAM, SOCK_SEQPACKET, SOCK_DGRAM}, open[3][2], half[3][2], shut[3][2];
    for (int i = 0; i < 3; i++) {
        pair(kinds[i], open[i]), pair(kinds[i], half[i]), pair(kinds[i], shut[i]);
        put(open[i][0], "one"), put(open[i][0], "two"), put(open[i][1], "three");
        fcntl(open[i][0], F_SETFL, O_NONBLOCK);
        set(open[i][0], SOL_SOCKET, SO_SNDBUF, 20000);
        put(half[i][1], "last");
        put(shut[i][0], "end"), shutdown(shut[i][0], SHUT_WR);
    }
    int reset[2], peeking[2], twin = dup(open[0][0]);
    pair(SOCK_STREAM, reset), put(reset[0], "unread"), put(reset[1], "bye");
    pair(SOCK_STREAM, peeking), put(peeking[1], "abcd");
    set(peeking[0], SOL_SOCKET, SO_PEEK_OFF, 2), set(peeking[1], SOL_SOCKET, SO_PASSCRED, 1);
    close(reset[1]), close(half[0][1]), close(half[1][1]), close(half[2][1]);
    stop();
    for (int i = 0; i < 3; i++) {
        assert(option(open[i][0], SOL_SOCKET, SO_TYPE) == kinds[i]);
        assert(i ? takes(open[i][1], "one") && takes(open[i][1], "two") : takes(open[i][1], "onetwo"));
        assert(takes(open[i][0], "three") && fails(open[i][0], EAGAIN) && fails(open[i][1], EAGAIN));
        assert(fcntl(open[i][0], F_GETFL) & O_NONBLOCK && !(fcntl(open[i][1], F_GETFL) & O_NONBLOCK));
        assert(option(open[i][0], SOL_SOCKET, SO_SNDBUF) == 40000 && are_joined(open[i][0], open[i][1]));
        assert(option(open[i][1], SOL_SOCKET, SO_PEEK_OFF) == -1);
        assert(takes(half[i][0], "last") && takes(shut[i][1], "end") && is_broken(shut[i][0]));
        put(shut[i][1], "reply");
        assert(takes(shut[i][0], "reply") && !option(shut[i][1], SOL_SOCKET, SO_PASSCRED));
        if (kinds[i] == SOCK_DGRAM)
            assert(send(half[i][0], "x", 1, 0) < 0 && errno == ECONNREFUSED);
        else
            assert(takes(half[i][0], "") && is_broken(half[i][0]) && takes(shut[i][1], ""));
    }
    assert(are_joined(twin, open[0][1]));
    assert(takes(reset[0], "bye") && fails(reset[0], ECONNRESET) && takes(reset[0], ""));
    assert(option(peeking[0], SOL_SOCKET, SO_PEEK_OFF) == 2 && takes(peeking[0], "abcd"));
    assert(option(peeking[1], SOL_SOCKET, SO_PASSCRED));
}

static void stream(void)
{
    int ends[2];
    pair(SOCK_STREAM, ends), put(ends[0], "unread");
    stop();
    assert(takes(ends[1], "unread") && are_joined(ends[0], ends[1]));
}

static void empty_messages(void)
{
    const char *texts[] = {"", "", "a", "", "bc", ""};
    int ends[2][2];
    pair(SOCK_DGRAM, ends[0]), pair(SOCK_SEQPACKET, ends[1]);
    for (int i = 0; i < 12; i++)
        put(ends[i / 6][0], texts[i % 6]);
    shutdown(ends[1][0], SHUT_WR);
    stop();
    /* With credentials, an empty message differs from the end. */
    set(ends[1][1], SOL_SOCKET, SO_PASSCRED, 1);
    for (int i = 0; i < 12; i++) {
        struct msghdr header = {0};
        assert(recvmsg(ends[i / 6][1], &header, MSG_PEEK | MSG_DONTWAIT) == 0);
        assert((i < 6 || header.msg_flags & MSG_CTRUNC) && takes(ends[i / 6][1], texts[i % 6]));
    }
    struct msghdr header = {0};
    assert(fails(ends[0][1], EAGAIN) && recvmsg(ends[1][1], &header, 0) == 0 && !header.msg_flags);
}

static void connections(void)
{
    const char *names[] = {"/absolute", "relative", "@abstract"};
    int listeners[3], clients[3], accepted[3], waiting[3][2], abandoned[3];
    for (int i = 0; i < 3; i++) {
        int kind = i == 1 ? SOCK_SEQPACKET : SOCK_STREAM;
        listeners[i] = listening(kind, named(names[i]));
        clients[i] = connect_to(i ? socket(AF_UNIX, kind, 0) : bound(kind, named("@client")), named(names[i]));
        accepted[i] = accept(listeners[i], NULL, NULL);
        put(clients[i], "question"), put(accepted[i], "answer");
        abandoned[i] = client(kind, named(names[i]));
        int gone = accept(listeners[i], NULL, NULL);
        put(gone, "bye"), close(gone);
        waiting[i][0] = socket(AF_UNIX, kind, 0);
        waiting[i][1] = client(kind, named(names[i]));
        connect_to(waiting[i][0], named(names[i]));
    }
    chmod("absolute", 0640);
    const char *closed[] = {"/removed", "/left", "@closed"};
    int orphans[6][2];
    for (int i = 0; i < 3; i++) {
        int listener = listening(SOCK_STREAM, named(closed[i]));
        for (int j = i; j < 6; j += 3)
            orphans[j][0] = client(SOCK_STREAM, named(closed[i])), orphans[j][1] = accept(listener, NULL, NULL);
        close(listener);
    }
    unlink("removed");
    int blank = socket(AF_UNIX, SOCK_STREAM, 0), idle = bound(SOCK_STREAM, named("/idle"));
    stop();
    for (int i = 0; i < 3; i++) {
        struct address name = named(names[i]);
        assert(same(address_of(listeners[i], 0), name) && same(address_of(accepted[i], 0), name));
        assert(same(address_of(clients[i], 1), name) && same(address_of(abandoned[i], 1), name));
        assert(takes(accepted[i], "question") && takes(clients[i], "answer"));
        assert(are_joined(clients[i], accepted[i]) && takes(abandoned[i], "bye") && is_broken(abandoned[i]));
        /* Linux lets in one more than the backlog. */
        int kind = option(listeners[i], SOL_SOCKET, SO_TYPE) | SOCK_NONBLOCK;
        client(kind, name), client(kind, name);
        assert(connect(socket(AF_UNIX, kind, 0), &name.any, name.len) < 0 && errno == EAGAIN);
        assert(are_joined(waiting[i][1], accept(listeners[i], NULL, NULL)));
        assert(are_joined(waiting[i][0], accept(listeners[i], NULL, NULL)));
    }
    assert(same(address_of(accepted[0], 1), named("@client")));
    for (int i = 0; i < 6; i++)
        assert(are_joined(orphans[i][0], orphans[i][1]) && same(address_of(orphans[i][0], 1), named(closed[i % 3])));
    struct stat file;
    assert(stat("absolute", &file) == 0 && (file.st_mode & 0777) == 0640);
    assert(access("removed", F_OK) < 0 && access("left", F_OK) == 0 && listen(idle, 1) == 0);
    connect_to(blank, named("/idle"));
    assert(are_joined(blank, accept(idle, NULL, NULL)));
}

static void datagrams(void)
{
    struct address server_name = named("/server"), sender;
    int server = bound(SOCK_DGRAM, server_name), nameless = client(SOCK_DGRAM, server_name);
    int known = connect_to(bound(SOCK_DGRAM, named("@known")), server_name);
    put(known, "first"), put(nameless, "second"), put(known, "third");
    struct address to = named("@known");
    assert(sendto(server, "reply", 5, 0, &to.any, to.len) == 5);
    stop();
    assert(gets_from(server, "first", &sender) && same(sender, to));
    assert(gets_from(server, "second", &sender) && sender.len == 0);
    assert(takes(server, "third") && fails(server, EAGAIN));
    assert(gets_from(known, "reply", &sender) && same(sender, server_name));
    put(nameless, "more");
    assert(takes(server, "more"));
}

static void internet(void)
{
    /* Some hosts have no IPv6. */
    struct address six = loopback(AF_INET6), names[2][3];
    int probe = socket(AF_INET6, SOCK_DGRAM, 0), families = bind(probe, &six.any, six.len) ? 1 : 2;
    close(probe);
    int made[2][3], blank[2];
    for (int i = 0; i < families; i++) {
        struct address any_port = loopback(i ? AF_INET6 : AF_INET);
        made[i][0] = socket(any_port.any.sa_family, SOCK_STREAM, 0);
        set(made[i][0], SOL_SOCKET, SO_REUSEADDR, 1), set(made[i][0], IPPROTO_TCP, TCP_NODELAY, 1);
        set(made[i][0], IPPROTO_TCP, TCP_KEEPIDLE, 77), set(made[i][0], SOL_SOCKET, SO_RCVBUF, 30000);
        assert(bind(made[i][0], &any_port.any, any_port.len) == 0 && listen(made[i][0], 5) == 0);
        made[i][1] = bound(SOCK_DGRAM | SOCK_NONBLOCK, any_port), made[i][2] = bound(SOCK_STREAM, any_port);
        set(made[i][1], SOL_SOCKET, SO_BROADCAST, 1);
        blank[i] = socket(any_port.any.sa_family, SOCK_STREAM, 0);
        for (int j = 0; j < 3; j++)
            names[i][j] = address_of(made[i][j], 0);
    }
    stop();
    for (int i = 0; i < families; i++) {
        for (int j = 0; j < 3; j++)
            assert(same(address_of(made[i][j], 0), names[i][j]));
        struct tcp_info info;
        assert(getsockopt(made[i][0], IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) == 0);
        assert(info.tcpi_sacked == 5 && option(made[i][0], SOL_SOCKET, SO_RCVBUF) == 60000);
        assert(option(made[i][0], IPPROTO_TCP, TCP_NODELAY) && option(made[i][0], IPPROTO_TCP, TCP_KEEPIDLE) == 77);
        assert(address_of(blank[i], 0).four.sin_port == 0 && !option(made[i][2], SOL_SOCKET, SO_ACCEPTCONN));
        connect_to(blank[i], names[i][0]);
        assert(are_joined(blank[i], accept(made[i][0], NULL, NULL)));
        assert(fcntl(made[i][1], F_GETFL) & O_NONBLOCK && option(made[i][1], SOL_SOCKET, SO_BROADCAST));
        put(client(SOCK_DGRAM, names[i][1]), "datagram");
        assert(poll(&(struct pollfd){made[i][1], POLLIN, 0}, 1, -1) == 1 && takes(made[i][1], "datagram"));
    }
}

#define LARGE (4 << 20)
static int lines[8][2], doors[2], poller;
static unsigned char pattern[LARGE], landed[LARGE];

static void receiver(void) { assert(takes(lines[0][0], "0")); }
static void timed_receiver(void) { assert(takes(lines[1][0], "1")); }
static void acceptor(void) { assert(accept(doors[0], NULL, NULL) >= 0); }
static void timed_acceptor(void) { assert(accept(doors[1], NULL, NULL) >= 0); }
static void polling(void) { assert(poll(&(struct pollfd){lines[2][0], POLLIN, 0}, 1, -1) == 1); }
static void writer(void) { assert(write(lines[4][0], pattern, LARGE) == LARGE); }
static void sender(void) { assert(send(lines[5][0], pattern, LARGE, 0) == LARGE); }

static void epolling(void)
{
    struct epoll_event event;
    assert(epoll_wait(poller, &event, 1, -1) == 1 && event.data.u64 == 42);
}

static void message_sender(void)
{
    struct iovec parts[] = {{pattern, 1000}, {pattern + 1000, LARGE - 1000}};
    assert(sendmsg(lines[6][0], &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, 0) == LARGE);
}

static void whole_receiver(void)
{
    char room[6];
    assert(recv(lines[7][0], room, 6, MSG_WAITALL) == 6 && !memcmp(room, "abcdef", 6));
}

static void blocked(void)
{
    for (int i = 0; i < LARGE; i++)
        pattern[i] = i % 251;
    for (int i = 0; i < 8; i++)
        pair(SOCK_STREAM, lines[i]);
    doors[0] = listening(SOCK_STREAM, named("@plain")), doors[1] = listening(SOCK_STREAM, named("@timed"));
    limit_time(lines[1][0], SO_RCVTIMEO, 1000000000), limit_time(doors[1], SO_RCVTIMEO, 1000000000);
    limit_time(lines[5][0], SO_SNDTIMEO, 1000000000);
    poller = epoll_create1(0);
    epoll_ctl(poller, EPOLL_CTL_ADD, lines[3][0], &(struct epoll_event){EPOLLIN, {.u64 = 42}});
    put(lines[7][1], "abc");
    pthread_t threads[] = {
        blocked_in(SYS_recvfrom, receiver),      blocked_in(SYS_recvfrom, timed_receiver),
        blocked_in(SYS_accept, acceptor),        blocked_in(SYS_accept, timed_acceptor),
        blocked_in(SYS_poll, polling),           blocked_in(SYS_epoll_wait, epolling),
        blocked_in(SYS_write, writer),           blocked_in(SYS_sendto, sender),
        blocked_in(SYS_sendmsg, message_sender), blocked_in(SYS_recvfrom, whole_receiver),
    };
    /* It now holds more than its buffer has room for. */
    set(lines[4][0], SOL_SOCKET, SO_SNDBUF, 30000);
    stop();
    put(lines[0][1], "0"), put(lines[1][1], "1"), put(lines[2][1], "2"), put(lines[3][1], "3");
    put(lines[7][1], "def"), client(SOCK_STREAM, named("@plain")), client(SOCK_STREAM, named("@timed"));
    for (int i = 4; i < 7; i++)
        assert(recv(lines[i][1], landed, LARGE, MSG_WAITALL) == LARGE && !memcmp(landed, pattern, LARGE));
    for (int i = 0; i < 10; i++)
        pthread_join(threads[i], NULL);
    assert(option(lines[4][0], SOL_SOCKET, SO_SNDBUF) == 60000);
}

static void timing_out(void)
{
    assert(recv(lines[0][0], landed, 1, 0) < 0 && errno == EAGAIN);
    close(creat("timed-out", 0600));
}

static void time_limit(void)
{
    pair(SOCK_STREAM, lines[0]), limit_time(lines[0][0], SO_RCVTIMEO, 500000);
    pthread_t thread = blocked_in(SYS_recvfrom, timing_out);
    stop();
    pthread_join(thread, NULL);
}

/* A child sends back what it gets, so bytes are on their way at any pause. */
static void processes(void)
{
    int ends[2], count = 0;
    pair(SOCK_STREAM, ends);
    if (!fork()) {
        /* A parent with a child could be saved only in namespaces, so the child is an orphan. */
        if (fork())
            _exit(0);
        close(ends[0]);
        for (ssize_t len; (len = read(ends[1], landed, 5000)) > 0;)
            assert(write(ends[1], landed, len) == len);
        _exit(0);
    }
    wait(NULL), close(ends[1]);
    dprintf(1, "stopped\n");
    do {
        memset(pattern, ++count, 20000);
        assert(write(ends[0], pattern, 20000) == 20000);
        assert(recv(ends[0], landed, 20000, MSG_WAITALL) == 20000 && !memcmp(landed, pattern, 20000));
    } while (!poll(&(struct pollfd){0, POLLIN, 0}, 1, 0));
    say(NULL), shutdown(ends[0], SHUT_WR);
    assert(takes(ends[0], ""));
}

/* One listener, whose address the argument names. The test asks for its port. */
static void listener(void)
{
    int is_tcp = !strcmp(argument, "tcp");
    int made = listening(SOCK_STREAM, is_tcp ? loopback(AF_INET) : named(argument));
    char port[8];
    sprintf(port, "%d", ntohs(address_of(made, 0).four.sin_port));
    stop();
    say(port);
    close(accept(made, NULL, NULL));
}

static void in_flight(void)
{
    int ends[2];
    pair(SOCK_STREAM, ends);
    struct { struct cmsghdr header; int number; } rights = {{CMSG_LEN(4), SOL_SOCKET, SCM_RIGHTS}, 0};
    struct msghdr message = {NULL, 0, &(struct iovec){"x", 1}, 1, &rights, sizeof rights, 0};
    assert(sendmsg(ends[0], &message, 0) == 1);
    stop();
    assert(takes(ends[1], "x"));
}

static void credentials(void)
{
    int ends[2];
    pair(SOCK_DGRAM, ends), set(ends[1], SOL_SOCKET, SO_PASSCRED, 1), put(ends[0], "x");
    stop();
    assert(takes(ends[1], "x"));
}

static void unaccepted(void)
{
    int made = listening(SOCK_STREAM, named("@door"));
    put(client(SOCK_STREAM, named("@door")), "early");
    stop();
    assert(takes(accept(made, NULL, NULL), "early"));
}

static void unread_datagram(void)
{
    int made = bound(SOCK_DGRAM, loopback(AF_INET)), from = client(SOCK_DGRAM, address_of(made, 0));
    put(from, "x"), close(from), poll(&(struct pollfd){made, POLLIN, 0}, 1, -1);
    stop();
    assert(takes(made, "x"));
}

static void unreported_error(void)
{
    int ends[2];
    pair(SOCK_SEQPACKET, ends), put(ends[0], "x"), close(ends[1]);
    stop();
    assert(fails(ends[0], ECONNRESET));
}

static void tcp(void)
{
    int made = listening(SOCK_STREAM, loopback(AF_INET)), one = client(SOCK_STREAM, address_of(made, 0));
    int other = accept(made, NULL, NULL);
    stop();
    assert(are_joined(one, other));
    close(one), close(other);
}

static void multicast(void)
{
    int made = socket(AF_INET, SOCK_DGRAM, 0);
    struct ip_mreq group = {{inet_addr("239.1.2.3")}, {htonl(INADDR_LOOPBACK)}};
    assert(setsockopt(made, IPPROTO_IP, IP_ADD_MEMBERSHIP, &group, sizeof group) == 0);
    stop();
    close(made);
}

static void moved(void)
{
    int made = listening(SOCK_STREAM, named("/first"));
    rename("first", "second");
    stop();
    close(made);
}

static void outside(void)
{
    stop();
    int made = client(SOCK_STREAM, named("outside"));
    stop();
    put(made, "x"), close(made);
}

int main(int count, char **words)
{
#define SCENE(name) {#name, name}
    const struct scene scenes[] = {
        SCENE(pairs),      SCENE(empty_messages), SCENE(connections),     SCENE(datagrams),
        SCENE(internet),   SCENE(blocked),        SCENE(time_limit),      SCENE(processes),
        SCENE(listener),   SCENE(in_flight),      SCENE(credentials),     SCENE(unaccepted),
        SCENE(tcp),        SCENE(multicast),      SCENE(unread_datagram), SCENE(unreported_error),
        SCENE(moved),      SCENE(outside),        SCENE(stream),
    };
    return count < 2 || play(scenes, words);
}
