/* Under MPI_THREAD_MULTIPLE. Rank 0 prints its steps until the file "go" is there.
 *   racing   four threads of each rank call MPI at once
 *   taking   they take turns, so that no two calls overlap */
#include <pthread.h>
#include <signal.h>
#include <sys/time.h>
#include <time.h>

#include "common.h"

enum { THREADS = 4, LARGE = 40000 };

static MPI_Comm comms[THREADS];
static long step;

static void *exchange(void *argument)
{
    long thread = (long)argument, sum, mine = step + thread + rank;
    int next = (rank + 1) % ranks, last = (rank + ranks - 1) % ranks, is_main;
    MPI_Is_thread_main(&is_main);
    CHECK(!is_main);
    long *out = calloc(2 * LARGE, sizeof *out), *in = out + LARGE;
    int count = step % 8 ? 1 : LARGE;
    out[count - 1] = mine;
    MPI_Request request;
    MPI_Message message;
    MPI_Issend(out, count, MPI_LONG, next, thread, WORLD, &request);
    MPI_Mprobe(last, thread, WORLD, &message, MPI_STATUS_IGNORE);
    MPI_Mrecv(in, count, MPI_LONG, &message, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(in[count - 1] == step + thread + last);
    free(out);

    MPI_Comm copy;
    MPI_Comm_dup(comms[thread], &copy);
    MPI_Allreduce(&mine, &sum, 1, MPI_LONG, MPI_SUM, copy);
    CHECK(sum == ranks * (step + thread) + ranks * (ranks - 1) / 2);
    MPI_Comm_free(&copy);
    return NULL;
}

/* It waits from the first step to the last, and must hold up nobody. */
static void *await_the_end(void *steps)
{
    MPI_Recv(steps, 1, MPI_LONG, 0, 0, MPI_COMM_SELF, MPI_STATUS_IGNORE);
    return NULL;
}

/* As a sampling profiler does, at any point of a call. */
static void read_a_clock(int signal)
{
    (void)signal;
    clock_gettime(CLOCK_MONOTONIC, &(struct timespec){0});
}

int main(int argc, char **argv)
{
    int level, is_racing = argc > 1 && !strcmp(argv[1], "racing");
    MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &level);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    setvbuf(stdout, NULL, _IOLBF, 0);
    CHECK(level == MPI_THREAD_MULTIPLE);
    for (int i = 0; i < THREADS; i++)
        MPI_Comm_dup(WORLD, &comms[i]);

    long steps = -1;
    pthread_t waiter, threads[THREADS];
    if (is_racing) {
        pthread_create(&waiter, NULL, await_the_end, &steps);
        signal(SIGALRM, read_a_clock);
        setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, NULL);
    }
    for (; agree_to_go_on("go"); step++) {
        for (long i = 0; i < THREADS; i++) {
            pthread_create(&threads[i], NULL, exchange, (void *)i);
            if (!is_racing)
                pthread_join(threads[i], NULL);
        }
        for (int i = 0; is_racing && i < THREADS; i++)
            pthread_join(threads[i], NULL);
        if (rank == 0)
            printf("step %ld\n", step);
        usleep(5000);
    }
    if (is_racing) {
        MPI_Ssend(&step, 1, MPI_LONG, 0, 0, MPI_COMM_SELF);
        pthread_join(waiter, NULL);
        CHECK(steps == step);
    }
    return MPI_Finalize();
}
