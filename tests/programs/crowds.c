/* Sends that outrun their receives, chosen by the first argument. */
#include <sys/resource.h>

#include "common.h"

enum { MIB = 1 << 20, LARGE = 96 * MIB, MANY = 200000 };

static char block[LARGE];

/* Rank 0 takes a large message from each rank in turn, and prints its peak of memory in MiB. */
static void gather(void)
{
    memset(block, rank, LARGE);
    MPI_Barrier(WORLD);
    if (rank > 0)
        MPI_Send(block, LARGE, MPI_BYTE, 0, 0, WORLD);
    for (int from = 1; rank == 0 && from < ranks; from++) {
        MPI_Recv(block, LARGE, MPI_BYTE, from, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK(block[0] == from && block[LARGE - 1] == from);
    }
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    if (rank == 0)
        printf("%ld\n", usage.ru_maxrss >> 10);
}

/* A small message lies behind one that is beyond the quota. It is wanted first, by a receive or a probe. */
static void overtake(void)
{
    for (int way = 0; way < 3; way++) {
        MPI_Request large;
        if (rank == 1) {
            MPI_Isend(block, LARGE, MPI_BYTE, 0, 0, WORLD, &large);
            MPI_Send(&way, 1, MPI_INT, 0, 1, WORLD);
            MPI_Wait(&large, MPI_STATUS_IGNORE);
            continue;
        }
        for (int found = way != 1; !found;)
            MPI_Iprobe(MPI_ANY_SOURCE, 1, WORLD, &found, MPI_STATUS_IGNORE);
        if (way == 2)
            MPI_Probe(1, 1, WORLD, MPI_STATUS_IGNORE);
        int got;
        MPI_Recv(&got, 1, MPI_INT, 1, 1, WORLD, MPI_STATUS_IGNORE);
        MPI_Recv(block, LARGE, MPI_BYTE, 1, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK(got == way);
    }
}

/* Buffered sends return while their receiver is outside MPI, and need no call after the detach. */
static void buffered(void)
{
    void *buffer = malloc(LARGE);
    int size = LARGE;
    MPI_Buffer_attach(buffer, size);
    for (int part = 0; rank == 1 && part < 3; part++)
        MPI_Bsend(block, LARGE / 4, MPI_BYTE, 0, 0, WORLD);
    if (rank == 1)
        fclose(fopen("sent", "w"));
    await("sent");
    for (int part = 0; rank == 0 && part < 3; part++)
        MPI_Recv(block, LARGE / 4, MPI_BYTE, 1, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Buffer_detach(&buffer, &size);
    if (rank == 0)
        fclose(fopen("received", "w"));
    await("received");
}

/* Rank 1 asks about all of these at once, when they have waited for a while. */
static void synchronous(void)
{
    static MPI_Request requests[MANY];
    for (int i = 0; rank == 1 && i < MANY; i++)
        MPI_Issend(NULL, 0, MPI_BYTE, 0, 0, WORLD, &requests[i]);
    MPI_Barrier(WORLD);
    if (rank == 1)
        MPI_Waitall(MANY, requests, MPI_STATUSES_IGNORE);
    else
        sleep(1);
    for (int i = 0; rank == 0 && i < MANY; i++)
        MPI_Recv(NULL, 0, MPI_BYTE, 1, 0, WORLD, MPI_STATUS_IGNORE);
}

int main(int argc, char **argv)
{
    begin();
    CHECK(argc == 2);
    (!strcmp(argv[1], "gather") ? gather : !strcmp(argv[1], "overtake") ? overtake
     : !strcmp(argv[1], "buffered") ? buffered : synchronous)();
    return MPI_Finalize();
}
