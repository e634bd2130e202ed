/* Rank 0 deals out tasks that depend on every race that it sees: which worker a wildcard takes,
 * how often a probe fails, which request completes, and the clock. Master and workers each keep
 * a hash of the tasks, and compare them at the end. It deals as many tasks as its first argument
 * says, or runs until the last worker finds "go". With a second argument, the tasks also depend on
 * the master's process id, which is not logged. */
#include <stdint.h>

#include "common.h"

enum { TASK, RESULT, TICK, MOST = 16 };
#define STOP UINT64_MAX

static uint64_t mix(uint64_t hash, uint64_t value)
{
    return (hash ^ value) * 0x100000001b3 + 1;
}

static uint64_t master(uint64_t *dealt, uint64_t most, int is_flaky)
{
    MPI_Request ticks[MOST];
    uint64_t seen = 0, result, tasks = 0;
    int workers = ranks - 1, is_last_round = 0;
    for (int w = 0; w < workers; w++)
        MPI_Irecv(NULL, 0, MPI_BYTE, w + 1, TICK, WORLD, &ticks[w]);
    for (int working = workers; working > 0; tasks++) {
        MPI_Status status;
        int found = 0, ticked;
        while (tasks % 2 && !found) {
            MPI_Iprobe(MPI_ANY_SOURCE, RESULT, WORLD, &found, MPI_STATUS_IGNORE);
            seen = mix(seen, found);
        }
        MPI_Recv(&result, 1, MPI_UINT64_T, MPI_ANY_SOURCE, RESULT, WORLD, &status);
        MPI_Waitany(workers, ticks, &ticked, MPI_STATUS_IGNORE);
        MPI_Irecv(NULL, 0, MPI_BYTE, ticked + 1, TICK, WORLD, &ticks[ticked]);
        seen = mix(mix(mix(seen, status.MPI_SOURCE), ticked), MPI_Wtime() * 1e9);

        seen = mix(seen, is_flaky ? getpid() : 0);
        is_last_round |= result == STOP || tasks == most;
        uint64_t task = is_last_round ? STOP : seen >> 1;
        working -= is_last_round;
        dealt[status.MPI_SOURCE] = mix(dealt[status.MPI_SOURCE], task);
        MPI_Send(&task, 1, MPI_UINT64_T, status.MPI_SOURCE, TASK, WORLD);
        if (tasks % 50 == 0)
            printf("task %lu\n", tasks);
    }
    for (int w = 0; w < workers; w++)
        MPI_Cancel(&ticks[w]);
    MPI_Waitall(workers, ticks, MPI_STATUSES_IGNORE);
    return tasks;
}

static uint64_t worker(void)
{
    uint64_t taken = 0;
    for (uint64_t task = 0; task != STOP;) {
        usleep(task % 1000);
        uint64_t result = rank == ranks - 1 && signalled("go") ? STOP : 0;
        MPI_Send(NULL, 0, MPI_BYTE, 0, TICK, WORLD);
        MPI_Send(&result, 1, MPI_UINT64_T, 0, RESULT, WORLD);
        MPI_Recv(&task, 1, MPI_UINT64_T, 0, TASK, WORLD, MPI_STATUS_IGNORE);
        taken = mix(taken, task);
    }
    return taken;
}

int main(int argc, char **argv)
{
    uint64_t dealt[MOST] = {0}, taken[MOST];
    begin();
    uint64_t own = rank == 0 ? master(dealt, argc > 1 ? (uint64_t)atol(argv[1]) : STOP, argc > 2)
                             : worker();
    MPI_Gather(&own, 1, MPI_UINT64_T, taken, 1, MPI_UINT64_T, 0, WORLD);
    for (int w = 1; rank == 0 && w < ranks; w++)
        CHECK(dealt[w] == taken[w]);
    if (rank == 0)
        puts("the master and its workers agree");
    return MPI_Finalize();
}
