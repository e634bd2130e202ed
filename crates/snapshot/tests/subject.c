/* Answers each line of standard input with a checked count of the lines so far. Every answer uses
 * state that an image has to carry. "socket" opens one that no image holds, and "quit" joins the
 * threads and exits. */
#define _GNU_SOURCE
#include <assert.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

static sem_t asked, answered;
static volatile sig_atomic_t signals;
static volatile int from_thread, stop;
static __thread int own_count;

static void on_signal(int number)
{
    signals += number == SIGUSR1;
}

static void *waiter(void *unused)
{
    while (sem_wait(&asked) == 0 && !stop) {
        from_thread = ++own_count;
        sem_post(&answered);
    }
    return unused;
}

/* Its two sums stay in registers, and must stay in step. */
static void *spinner(void *unused)
{
    double sum = 0;
    for (long count = 0; !stop; count++, sum += 1)
        assert(sum == count);
    return unused;
}

/* It is in the vdso most of the time. */
static void *clock_watcher(void *unused)
{
    for (struct timespec now; !stop;)
        assert(clock_gettime(CLOCK_MONOTONIC, &now) == 0 && now.tv_sec > 0);
    return unused;
}

static void *sleeper(void *unused)
{
    nanosleep(&(struct timespec){.tv_sec = 1000}, NULL);
    assert(!"a pause or a restore cut the sleep short");
    return unused;
}

static int descend(int depth)
{
    volatile char frame[4096] = {1};
    return depth ? descend(depth - 1) + frame[0] : 0;
}

static int *mapped(int flags, int advice)
{
    int *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_ANONYMOUS | flags, -1, 0);
    assert(page != MAP_FAILED && madvise(page, 4096, advice) == 0);
    return page;
}

int main(void)
{
    pthread_t threads[4];
    void *(*bodies[])(void *) = {waiter, spinner, sleeper, clock_watcher};
    sem_init(&asked, 0, 0);
    sem_init(&answered, 0, 0);
    for (int i = 0; i < 4; i++)
        pthread_create(&threads[i], NULL, bodies[i], NULL);
    signal(SIGUSR1, on_signal);
    int *counters[] = {mapped(MAP_SHARED, MADV_NORMAL), mapped(MAP_PRIVATE, MADV_DONTFORK),
                       mapped(MAP_PRIVATE, MADV_WIPEONFORK)};
    int *hidden = mapped(MAP_PRIVATE, MADV_NORMAL);
    int file = fileno(fopen("log", "w")), twin = dup(file);

    char line[16];
    for (int count = 1; fgets(line, sizeof line, stdin) && strcmp(line, "quit\n"); count++) {
        if (!strcmp(line, "socket\n"))
            socket(AF_NETLINK, SOCK_DGRAM, 0);
        sem_post(&asked);
        sem_wait(&answered);
        raise(SIGUSR1);
        assert(from_thread == count && signals == count && own_count == 0);
        for (int i = 0; i < 3; i++)
            assert(++*counters[i] == count);
        mprotect(hidden, 4096, PROT_READ | PROT_WRITE);
        assert(++*hidden == count);
        mprotect(hidden, 4096, PROT_NONE);
        /* The stack and the heap grow past where they had been. */
        assert(descend(64 * count) == 64 * count);
        memset(sbrk(100000), 1, 100000);
        assert(time(NULL) > 0 && access("log", F_OK) == 0);
        assert(write(count % 2 ? file : twin, "x", 1) == 1 && lseek(file, 0, SEEK_CUR) == count);
        printf("%d\n", count);
        fflush(stdout);
    }
    stop = 1;
    sem_post(&asked);
    pthread_join(threads[0], NULL);
    pthread_join(threads[1], NULL);
    return 7;
}
