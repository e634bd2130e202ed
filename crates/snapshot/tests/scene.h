/* A scene sets something up, stops for the test to take images, and then checks what it has. */
#define _GNU_SOURCE
#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

struct scene {
    const char *name;
    void (*play)(void);
};

static const char *argument;

/* Answers the test, and returns its next line. */
static char *say(const char *answer)
{
    static char line[4096];
    if (answer)
        dprintf(1, "%s\n", answer);
    if (!fgets(line, sizeof line, stdin))
        exit(0);
    return strtok(line, "\n");
}

static char *stop(void)
{
    return say("stopped");
}

struct sleeper {
    void (*body)(void);
    volatile int id;
    pthread_t thread;
};

static void *run_sleeper(void *shared)
{
    struct sleeper *sleeper = shared;
    sleeper->id = gettid();
    sleeper->body();
    return NULL;
}

/* Runs `body` in a thread, and returns when that is asleep in this system call. */
static pthread_t blocked_in(long call, void (*body)(void))
{
    struct sleeper *sleeper = calloc(1, sizeof *sleeper);
    sleeper->body = body;
    assert(pthread_create(&sleeper->thread, NULL, run_sleeper, sleeper) == 0);
    for (long found = -1; found != call; sched_yield()) {
        char path[64];
        sprintf(path, "/proc/self/task/%d/syscall", sleeper->id);
        FILE *file = fopen(path, "r");
        if (file && (fscanf(file, "%ld", &found), 1))
            fclose(file);
    }
    return sleeper->thread;
}

static int play(const struct scene *scenes, char **words)
{
    argument = words[2];
    while (strcmp(scenes->name, words[1]))
        scenes++;
    say(NULL);
    scenes->play();
    say("done");
    return 0;
}
