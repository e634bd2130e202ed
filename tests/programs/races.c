/* Every rank races with every other: wildcards, `MPI_Waitany`, polling, the clock and one-sided
 * access decide what it sends next. Each keeps a hash of what it sent to each rank and of what it
 * took from it, and they compare these at the end, with the tickets that they drew from one counter.
 * It runs as many rounds as its first argument says, or until the last rank finds "go". With no
 * argument or two, each sends the next rank much in every round. With "socket", rank 0 also holds
 * a netlink socket, which no image can. */
#include <stdint.h>
#include <sys/socket.h>

#include "common.h"

enum { MOST = 16, LARGE = 40000 };

static uint64_t seen, sent[MOST], taken[MOST];

static uint64_t mix(uint64_t hash, uint64_t value)
{
    return (hash ^ value) * 0x100000001b3 + 1;
}

static uint64_t mix_all(uint64_t hash, const uint64_t *values, int count)
{
    for (int i = 0; i < count; i++)
        hash = mix(hash, values[i]);
    return hash;
}

static void exchange(long round, int is_heavy)
{
    static uint64_t out[MOST][LARGE], in[LARGE];
    MPI_Request sends[MOST];
    MPI_Status status;
    int tag = round % 1000, count, index;
    for (int to = 0; to < ranks; to++) {
        count = round % 64 == 63 || (is_heavy && to == (rank + 1) % ranks) ? LARGE : 1 + seen % 8;
        for (int i = 0; i < count; i++)
            out[to][i] = seen + i;
        sent[to] = mix_all(sent[to], out[to], count);
        MPI_Isend(out[to], count, MPI_UINT64_T, to, tag, WORLD, &sends[to]);
    }
    for (int left = ranks; left > 0; left--) {
        for (int found = round % 4; !found; seen = mix(seen, found))
            MPI_Iprobe(MPI_ANY_SOURCE, tag, WORLD, &found, MPI_STATUS_IGNORE);
        MPI_Recv(in, LARGE, MPI_UINT64_T, MPI_ANY_SOURCE, tag, WORLD, &status);
        MPI_Get_count(&status, MPI_UINT64_T, &count);
        taken[status.MPI_SOURCE] = mix_all(taken[status.MPI_SOURCE], in, count);
        seen = mix(mix(seen, status.MPI_SOURCE), in[0]);
    }
    for (int left = ranks; left > 0; left--, seen = mix(seen, index))
        MPI_Waitany(ranks, sends, &index, MPI_STATUS_IGNORE);
    seen = mix(seen, MPI_Wtime() * 1e9);
}

int main(int argc, char **argv)
{
    long rounds = argc > 1 ? atol(argv[1]) : -1, round = 0;
    uint64_t *counter, one = 1, ticket, sums[2] = {0}, told[MOST];
    MPI_Win window;
    begin();
    if (argc > 2 && !strcmp(argv[2], "socket") && rank == 0)
        socket(AF_NETLINK, SOCK_DGRAM, 0);
    MPI_Win_allocate(sizeof *counter, 1, MPI_INFO_NULL, WORLD, &counter, &window);
    *counter = 0;
    MPI_Barrier(WORLD);
    MPI_Win_lock_all(0, window);
    for (; round != rounds && (round % 20 || agree_to_go_on("go")); round++) {
        exchange(round, argc != 2);
        MPI_Fetch_and_op(&one, &ticket, MPI_UINT64_T, 0, 0, MPI_SUM, window);
        MPI_Win_flush(0, window);
        seen = mix(seen, ticket);
        sums[0] += ticket, sums[1] += ticket * ticket;
        if (rank == 0 && round % 20 == 0)
            printf("step %ld\n", round / 20);
    }
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);

    MPI_Alltoall(sent, 1, MPI_UINT64_T, told, 1, MPI_UINT64_T, WORLD);
    CHECK(memcmp(told, taken, ranks * sizeof *told) == 0);
    MPI_Allreduce(MPI_IN_PLACE, sums, 2, MPI_UINT64_T, MPI_SUM, WORLD);
    for (ticket = 0; ticket < (uint64_t)round * ranks; ticket++)
        sums[0] -= ticket, sums[1] -= ticket * ticket;
    CHECK(sums[0] == 0 && sums[1] == 0);
    return MPI_Finalize();
}
