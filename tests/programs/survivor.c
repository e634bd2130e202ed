/* A task with no MPI that holds one of everything that an image must carry. Each step checks what the
 * step before has left, until there is a file "go". It prints whether its real process id has changed. */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/timerfd.h>
#include <sys/wait.h>
#include <unistd.h>

enum { BULK_BYTES = 200000 };

static pthread_mutex_t held = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static pthread_rwlock_t written = PTHREAD_RWLOCK_INITIALIZER;
static sem_t has_locks, may_unlock, signalled;
static int asleep[2], bulk[2];
static char signal_stack[65536];
static __thread int is_the_holder;

static void on_signal(int number)
{
    assert(is_the_holder && (char *)&number > signal_stack && (char *)&number < signal_stack + sizeof signal_stack);
    sem_post(&signalled);
}

static void *holder(void *unused)
{
    is_the_holder = 1;
    sigaltstack(&(stack_t){.ss_sp = signal_stack, .ss_size = sizeof signal_stack}, NULL);
    assert(!pthread_mutex_lock(&held) && !pthread_mutex_lock(&held) && !pthread_rwlock_wrlock(&written));
    sem_post(&has_locks);
    while (sem_wait(&may_unlock))
        assert(errno == EINTR);
    assert(!pthread_mutex_unlock(&held) && !pthread_mutex_unlock(&held) && !pthread_rwlock_unlock(&written));
    return unused;
}

static void *contender(void *unused)
{
    assert(!pthread_mutex_lock(&held) && !pthread_rwlock_rdlock(&written));
    return unused;
}

static void *reader(void *unused)
{
    assert(read(asleep[0], &unused, 1) < 0 && !"the read has ended");
    return unused;
}

static void *poller(void *unused)
{
    assert(epoll_wait(epoll_create1(0), &(struct epoll_event){0}, 1, -1) > 0 && !"the wait has ended");
    return unused;
}

/* Each write is larger than the pipe, so it is always in the middle of one. */
static void *bulk_writer(void *unused)
{
    static unsigned char bytes[BULK_BYTES];
    for (unsigned char round = 0;; round++)
        assert(write(bulk[1], memset(bytes, round, sizeof bytes), sizeof bytes) == sizeof bytes);
    return unused;
}

static void check_bulk(long step)
{
    unsigned char bytes[BULK_BYTES / 4];
    for (long count, got = 0; got < (long)sizeof bytes; got += count)
        assert((count = read(bulk[0], bytes + got, sizeof bytes - got)) > 0);
    assert(bytes[0] == (unsigned char)(step / 4) && !memcmp(bytes, bytes + 1, sizeof bytes - 1));
}

static long *mapped(int flags, int file, int advice)
{
    long *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, flags | (file < 0 ? MAP_ANONYMOUS : 0), file, 0);
    assert(page != MAP_FAILED && madvise(page, 4096, advice) == 0);
    return page;
}

static sigset_t only(int number)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, number);
    return set;
}

static long taken(int number)
{
    siginfo_t info;
    sigset_t set = only(number);
    assert(sigtimedwait(&set, &info, &(struct timespec){.tv_sec = 100}) == number);
    return (long)info.si_value.sival_ptr;
}

static long word_of(int file)
{
    long word;
    assert(read(file, &word, sizeof word) == sizeof word);
    return word;
}

static void put_word(int file, long word)
{
    assert(write(file, &word, sizeof word) == sizeof word);
}

static int exit_code_of(pid_t child)
{
    int status;
    assert(waitpid(child, &status, 0) == child);
    return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

static void live(void)
{
    pid_t first_id = getpid(), last_child = 0;
    assert(!prctl(PR_SET_CHILD_SUBREAPER, 1));
    int queue[2], orders[2], replies[2], counter = eventfd(0, 0), events = epoll_create1(0);
    int scratch = fileno(tmpfile()), memory = memfd_create("memory", 0), lock = open("lock", O_RDWR | O_CREAT, 0600);
    assert(!pipe(queue) && !pipe(orders) && !pipe(replies) && !pipe(asleep) && !pipe(bulk) && !ftruncate(memory, 4096));
    assert(!flock(lock, LOCK_EX) && !epoll_ctl(events, EPOLL_CTL_ADD, counter, &(struct epoll_event){EPOLLIN, {.u64 = 77}}));
    long *shared = mapped(MAP_SHARED, -1, MADV_NORMAL), *twins[] = {mapped(MAP_SHARED, memory, MADV_NORMAL), mapped(MAP_SHARED, memory, MADV_DONTFORK)};
    long *unforked = mapped(MAP_PRIVATE, -1, MADV_DONTFORK), *wiped = mapped(MAP_PRIVATE, -1, MADV_WIPEONFORK);

    pid_t zombie = fork();
    if (!zombie)
        _exit(5);
    pid_t terminated = fork();
    if (!terminated)
        raise(SIGTERM);
    /* A group that outlives its leader. */
    pid_t group = fork();
    if (!group) {
        if (!setpgid(0, 0) && !fork())
            pause();
        _exit(0);
    }
    assert(exit_code_of(group) == 0);
    char semaphore_name[32];
    snprintf(semaphore_name, sizeof semaphore_name, "/cmde-survivor-%d", first_id);
    sem_t *named = sem_open(semaphore_name, O_CREAT | O_EXCL, 0600, 0);
    int note = open("note", O_WRONLY | O_CREAT, 0600), reading = open("note", O_RDONLY);
    assert(named != SEM_FAILED && write(note, "old", 3) == 3);
    char *view = mmap(NULL, 3, PROT_READ, MAP_SHARED, reading, 0), *hidden = mmap(NULL, 3, PROT_NONE, MAP_PRIVATE, reading, 0);
    unsigned char *sparse = mmap(NULL, 1 << 22, PROT_READ, MAP_SHARED | MAP_ANONYMOUS, -1, 0), is_there;
    assert(!close(note) && !close(reading) && !lockf(lock, F_LOCK, 0));
    pid_t helper = fork();
    while (!helper)
        put_word(replies[1], *shared += word_of(orders[0]));

    sigset_t blocked = only(SIGALRM), through_file = only(SIGRTMIN + 2), now;
    for (int offset = 0; offset < 4; offset++)
        sigaddset(&blocked, SIGRTMIN + offset);
    pthread_sigmask(SIG_BLOCK, &blocked, NULL);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_signal, .sa_flags = SA_ONSTACK}, NULL);
    int signals = signalfd(-1, &through_file, 0), ticks = timerfd_create(CLOCK_MONOTONIC, 0);
    struct itimerspec often = {{0, 3000000}, {0, 3000000}}, left;
    timer_t dropped, periodic, distant;
    assert(!timer_create(CLOCK_REALTIME, NULL, &dropped) && !timer_create(CLOCK_REALTIME, NULL, &distant) && !timer_delete(dropped));
    assert(!timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGRTMIN + 3, .sigev_value = {42}}, &periodic));
    assert(!timer_settime(periodic, 0, &often, NULL) && !timerfd_settime(ticks, 0, &often, NULL));
    assert(!timer_settime(distant, 0, &(struct itimerspec){.it_value = {5000}}, NULL));
    assert(!setitimer(ITIMER_REAL, &(struct itimerval){{0, 3000}, {0, 3000}}, NULL));

    pthread_t threads[5];
    void *(*bodies[])(void *) = {holder, contender, reader, poller, bulk_writer};
    for (int i = 0; i < 5; i++)
        assert(!pthread_create(&threads[i], NULL, bodies[i], NULL) && (i > 0 || !sem_wait(&has_locks)));
    assert(!pthread_setname_np(threads[0], "holder"));

    for (long step = 0; access("go", F_OK); step++) {
        put_word(queue[1], step), put_word(counter, step + 1), put_word(scratch, step);
        assert(!sigqueue(getpid(), SIGRTMIN, (union sigval){.sival_ptr = (void *)step}) && !raise(SIGRTMIN + 1) && !kill(first_id, SIGRTMIN + 2));
        ++*twins[0], ++*unforked, ++*wiped;
        usleep(5000);

        struct epoll_event event;
        assert(epoll_wait(events, &event, 1, 0) == 1 && event.data.u64 == 77);
        assert(word_of(queue[0]) == step && word_of(counter) == step + 1 && word_of(ticks) > 0);
        long word;
        assert(lseek(scratch, 0, SEEK_END) == 8 * (step + 1) && pread(scratch, &word, 8, step / 2 * 8) == 8 && word == step / 2);
        struct signalfd_siginfo info;
        assert(taken(SIGRTMIN) == step && read(signals, &info, sizeof info) > 0 && taken(SIGRTMIN + 3) == 42);
        taken(SIGRTMIN + 1), taken(SIGALRM);
        assert(!sigpending(&now) && !sigismember(&now, SIGRTMIN) && !sigismember(&now, SIGRTMIN + 1));
        assert(!pthread_sigmask(SIG_BLOCK, NULL, &now) && sigismember(&now, SIGALRM) && !sigismember(&now, SIGUSR1));
        assert(!timer_gettime(distant, &left) && left.it_value.tv_sec > 4000);
        assert(*twins[1] == step + 1 && *unforked == step + 1 && *wiped == step + 1);
        put_word(orders[1], 1);
        assert(word_of(replies[0]) == step + 1 && *shared == step + 1);
        assert(!pthread_kill(threads[0], SIGUSR1) && !sem_wait(&signalled));
        check_bulk(step);
        assert(getpid() == first_id && pwrite(lock, "x", 1, 0) == 1);
        pid_t child = fork();
        if (!child)
            _exit(lockf(lock, F_TEST, 0) < 0 && getppid() == first_id ? 6 : 7);
        assert(exit_code_of(child) == 6 && (child > last_child || child < last_child - 1000 || syscall(SYS_getpid) != first_id));
        last_child = child;
    }

    char name[16];
    cpu_set_t processors;
    assert(!pthread_getname_np(threads[0], name, sizeof name) && !strcmp(name, "holder"));
    assert(!pthread_getaffinity_np(threads[0], sizeof processors, &processors));
    assert(flock(open("lock", O_RDWR), LOCK_EX | LOCK_NB) < 0);
    double (*root)(double) = dlsym(dlopen("libm.so.6", RTLD_NOW), "sqrt");
    assert(root(49) == 7);
    pid_t child = fork();
    if (!child)
        _exit(*wiped == 0 && msync(unforked, 4096, MS_ASYNC) < 0 ? 3 : 4);
    assert(exit_code_of(child) == 3 && exit_code_of(zombie) == 5);
    int status;
    assert(exit_code_of(terminated) == -SIGTERM && !killpg(group, SIGHUP) && wait(&status) > 0 && status == SIGHUP);
    assert(!mprotect(hidden, 3, PROT_READ) && !madvise(hidden, 3, MADV_DONTNEED) && *hidden == 'o' && write(open("note", O_WRONLY), "new", 3) == 3 && *view == 'n');
    assert(!mincore(sparse + 4096, 1, &is_there) && (!is_there || system("grep -q / /proc/swaps") == 0));
    char semaphore_path[48];
    snprintf(semaphore_path, sizeof semaphore_path, "/dev/shm/sem.%s", semaphore_name + 1);
    assert(!sem_post((sem_t *)mapped(MAP_SHARED, open(semaphore_path, O_RDWR), MADV_NORMAL)) && !sem_trywait(named) && !sem_unlink(semaphore_name));
    assert(!kill(helper, SIGKILL) && exit_code_of(helper) == -SIGKILL && wait(NULL) < 0);
    void *result;
    assert(!pthread_cancel(threads[2]) && !pthread_join(threads[2], &result) && result == PTHREAD_CANCELED);
    assert(!sem_post(&may_unlock) && !pthread_join(threads[0], NULL) && !pthread_join(threads[1], NULL));
    puts(syscall(SYS_getpid) == first_id ? "the same id" : "another id");
}

/* All of the above happens 5 MB down the stack, which grows on at the end. */
static int descend(int depth, void (*at_bottom)(void))
{
    volatile char frame[4096] = {1};
    if (depth == 0 && at_bottom)
        return at_bottom(), descend(400, NULL);
    return depth ? descend(depth - 1, at_bottom) + frame[0] : 0;
}

int main(void)
{
    return descend(1250, live) != 1650;
}
