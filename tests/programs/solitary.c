/* solitary SCENE [WAY]: one process's dealings with the kernel. It has no MPI, so that it can be
 * linked statically. Most scenes print "ready" and end when there is "go". */
#define _GNU_SOURCE
#include <aio.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#include <unistd.h>

#define CHECK(condition)                                                                 \
    do {                                                                                 \
        if (!(condition)) {                                                              \
            fprintf(stderr, "line %d: not true: %s: %m\n", __LINE__, #condition);        \
            exit(99);                                                                    \
        }                                                                                \
    } while (0)

enum { PAGE = 4096, FAR = 1 << 20 };

static void say_and_await(const char *word, const char *file)
{
    puts(word);
    while (access(file, F_OK) != 0)
        usleep(2000);
}

static void await_child(void)
{
    int status;
    CHECK(wait(&status) > 0 && status == 0);
}

/* Adds 1 to the byte at FAR in the file WAY.data. */
static void increment(char *program, const char *way)
{
    char byte[2] = {0}, name[32];
    snprintf(name, sizeof name, "%s.data", way);
    int file = open(name, O_RDWR);
    CHECK(pread(file, byte, 1, FAR) == 1);
    byte[0]++;
    if (!strcmp(way, "lio_listio")) {
        struct aiocb request = {
            .aio_fildes = file, .aio_lio_opcode = LIO_WRITE, .aio_buf = byte, .aio_nbytes = 1, .aio_offset = FAR};
        CHECK(lio_listio(LIO_WAIT, (struct aiocb *[]){&request}, 1, NULL) == 0);
    } else if (!strcmp(way, "mremap")) {
        char *mapping = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        CHECK((mapping = mremap(mapping, PAGE, FAR + PAGE, MREMAP_MAYMOVE)) != MAP_FAILED);
        mapping[FAR] = byte[0];
    } else if (!strcmp(way, "posix_spawn")) {
        posix_spawn_file_actions_t actions;
        pid_t child;
        CHECK(lseek(file, FAR, SEEK_SET) == FAR && posix_spawn_file_actions_init(&actions) == 0);
        CHECK(posix_spawn_file_actions_adddup2(&actions, file, 1) == 0);
        CHECK(posix_spawn(&child, program, &actions, NULL, (char *[]){program, "print", byte, NULL}, environ) == 0);
        await_child();
    } else if (!strcmp(way, "splice")) {
        int ends[2];
        CHECK(pipe(ends) == 0 && write(ends[1], byte, 1) == 1);
        CHECK(splice(ends[0], NULL, file, &(off64_t){FAR}, 1, 0) == 1);
    } else
        CHECK(pwrite(file, byte, 1, FAR) == 1);
    say_and_await("ready", "go");
}

static void *draw_raw(void *seed)
{
    long result = SYS_getrandom;
    __asm__ volatile("syscall" : "+a"(result) : "D"(seed), "S"(sizeof(long)), "d"(0) : "rcx", "r11", "memory");
    CHECK(result == sizeof(long));
    return NULL;
}

/* Prints a seed from each source, before "go" and again after it. */
static void seeds(void)
{
    long seeds[6];
    int ends[2];
    pthread_t thread;
    FILE *stream = fopen("/dev/urandom", "r");
    CHECK(stream && fread(&seeds[0], sizeof(long), 1, stream) == 1);
    CHECK(read(open("/dev/random", O_RDONLY), &seeds[1], sizeof(long)) == sizeof(long));
    CHECK(getrandom(&seeds[2], sizeof(long), 0) == sizeof(long));
    draw_raw(&seeds[3]);
    CHECK(pthread_create(&thread, NULL, draw_raw, &seeds[4]) == 0 && pthread_join(thread, NULL) == 0);
    CHECK(pipe(ends) == 0);
    if (fork() == 0) {
        draw_raw(&seeds[5]);
        _exit(write(ends[1], &seeds[5], sizeof(long)) != sizeof(long));
    }
    CHECK(read(ends[0], &seeds[5], sizeof(long)) == sizeof(long));
    await_child();
    for (int round = 0; round < 2; round++) {
        printf("urandom %lx, random %lx, libc %lx, raw %lx, thread %lx, child %lx\n", seeds[0], seeds[1], seeds[2],
               seeds[3], seeds[4], seeds[5]);
        if (round == 0)
            say_and_await("ready", "go");
    }
}

static volatile sig_atomic_t ticks;

static void tick(int signal)
{
    ticks += signal == SIGALRM;
}

/* Writes numbered lines until "go", under a timer whose signals restart no call. Prints how many. */
static void interrupted(void)
{
    struct stat found;
    int ends[2];
    long step = 0;
    CHECK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = tick}, NULL) == 0);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL) == 0);
    FILE *held = fopen("held", "w"), *file;
    do {
        CHECK(held && fprintf(held, "%ld\n", step) > 0 && fflush(held) == 0);
        CHECK((file = fopen("reopened", "a")) && fprintf(file, "%ld\n", step) > 0 && fclose(file) == 0);
        CHECK((file = fopen("draft", "w")) && fprintf(file, "%ld\n", ++step) > 0 && fclose(file) == 0);
        CHECK(rename("draft", "count") == 0 && stat("count", &found) == 0);
        CHECK(access("go", F_OK) == 0 || errno == ENOENT);
    } while (ticks < 100 || access("go", F_OK) != 0);
    CHECK(pipe(ends) == 0 && read(ends[0], &found, 1) == -1 && errno == EINTR);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL) == 0 && fclose(held) == 0);
    printf("%ld\n", step);
}

static char first_byte(const char *name)
{
    char byte;
    int file = open(name, O_RDONLY);
    CHECK(read(file, &byte, 1) == 1 && close(file) == 0);
    return byte;
}

/* Each of the three files begins with its name's first letter. */
static void shuffle(void)
{
    CHECK(first_byte("moved") == 'm' && first_byte("replaced") == 'r' && first_byte("deleted") == 'd');
    CHECK(rename("moved", "between") == 0 && rename("between", "replaced") == 0 && unlink("deleted") == 0);
    say_and_await("ready", "go");
}

/* "marked" has the extended attribute user.old, and a second name. "linked" may be written. */
static void mark(void)
{
    struct stat found;
    CHECK(stat("marked", &found) == 0 && (found.st_mode & 0777) == 0640);
    CHECK(removexattr("marked", "user.old") == 0);
    CHECK(fsetxattr(open("marked", O_RDONLY), "user.new", "1", 1, XATTR_CREATE) == 0);
    CHECK(stat("linked", &found) == 0 && found.st_mode & 0200);
    CHECK(link("linked", "new-link") == 0 && chmod("new-link", 0400) == 0);
    CHECK(chmod("marked", 0400) == 0 && chmod("a-link", 0440) == 0);
    say_and_await("ready", "go");
}

/* One descriptor stands for a pipe and for two files in turn, with no watched call between. */
static void switch_over(void)
{
    int files[] = {dup(1), open("one", O_WRONLY | O_APPEND), open("two", O_WRONLY | O_APPEND)};
    for (int turn = 0; turn < 6; turn++)
        CHECK(dup2(files[turn % 3], 50) == 50 && write(50, "x\n", 2) == 2);
    say_and_await("ready", "go");
}

/* Once there is "full", adds 1 to every byte of "blocks". */
static void update(void)
{
    char block[4 * PAGE];
    say_and_await("begun", "full");
    int file = open("blocks", O_RDWR);
    for (off_t place = 0; pread(file, block, sizeof block, place) == sizeof block; place += sizeof block) {
        for (size_t at = 0; at < sizeof block; at++)
            block[at]++;
        CHECK(pwrite(file, block, sizeof block, place) == sizeof block);
    }
    say_and_await("ready", "go");
}

int main(int argc, char **argv)
{
    CHECK(argc > 1 && setvbuf(stdout, NULL, _IOLBF, 0) == 0);
    const char *scene = argv[1];
    if (!strcmp(scene, "increment"))
        increment(argv[0], argv[2]);
    else if (!strcmp(scene, "print"))
        fputs(argv[2], stdout);
    else if (!strcmp(scene, "seeds"))
        seeds();
    else if (!strcmp(scene, "interrupted"))
        interrupted();
    else if (!strcmp(scene, "shuffle"))
        shuffle();
    else if (!strcmp(scene, "switch"))
        switch_over();
    else if (!strcmp(scene, "mark"))
        mark();
    else if (!strcmp(scene, "update"))
        update();
    else if (!strcmp(scene, "io_uring"))
        puts(syscall(SYS_io_uring_setup, 1, (char[120]){0}) < 0 ? strerrorname_np(errno) : "made");
    else {
        /* No image can hold a netlink socket. */
        CHECK(!strcmp(scene, "socket") && socket(AF_NETLINK, SOCK_DGRAM, 0) >= 0 && puts("held") > 0);
        pause();
    }
    return 0;
}
