/* Repeats one pattern of calls, and prints the microseconds that each repeat takes.
 *
 *     patterns NAME AMOUNT SECONDS
 *
 * AMOUNT is a size in bytes, or for `master` and `clock` the steps of work in each repeat. With no
 * arguments it only starts and ends. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
enum { WORK, STOP };

static int rank, ranks, amount;
static char *out, *in;
static volatile double sink;

/* Each step waits for the one before, and takes about 2 ns. */
static void work(void)
{
    double value = sink;
    for (int step = 0; step < amount; step++)
        value = value * 0.999 + 1;
    sink = value;
}

/* A repeat is one way. */
static void ping_pong(long repeats, int source)
{
    for (long done = 0; done < repeats && rank < 2; done++) {
        if (done % 2 == rank) {
            out[0]++;
            MPI_Send(out, amount, MPI_BYTE, 1 - rank, 0, WORLD);
        } else {
            MPI_Recv(out, amount, MPI_BYTE, source, 0, WORLD, MPI_STATUS_IGNORE);
        }
    }
}

/* With both neighbours in a ring. */
static void exchange_by_waitany(void)
{
    MPI_Request requests[4];
    for (int side = 0; side < 2; side++) {
        int step = side ? 1 : ranks - 1;
        MPI_Irecv(in + side * amount, amount, MPI_BYTE, (rank + ranks - step) % ranks, side, WORLD, &requests[side]);
        MPI_Isend(out, amount, MPI_BYTE, (rank + step) % ranks, side, WORLD, &requests[2 + side]);
    }
    for (int left = 4, index; left > 0; left--)
        MPI_Waitany(4, requests, &index, MPI_STATUS_IGNORE);
}

static void polled_allreduce(void)
{
    MPI_Request request;
    MPI_Iallreduce(out, in, amount / 8, MPI_DOUBLE, MPI_SUM, WORLD, &request);
    for (int is_done = 0; !is_done;)
        MPI_Test(&request, &is_done, MPI_STATUS_IGNORE);
}

/* Rank 0 gives the next task to whichever worker answers. */
static void master(long tasks)
{
    MPI_Status status;
    long task = 0;
    for (int working = ranks - 1; rank == 0 && working > 0; task++) {
        MPI_Recv(in, 8, MPI_BYTE, MPI_ANY_SOURCE, WORK, WORLD, &status);
        MPI_Send(&task, 1, MPI_LONG, status.MPI_SOURCE, task < tasks ? WORK : STOP, WORLD);
        working -= task >= tasks;
    }
    while (rank > 0) {
        MPI_Send(out, 8, MPI_BYTE, 0, WORK, WORLD);
        MPI_Recv(&task, 1, MPI_LONG, 0, MPI_ANY_TAG, WORLD, &status);
        if (status.MPI_TAG == STOP)
            break;
        work();
    }
}

static void fetch_and_op(long repeats)
{
    long *cell, one = 1, before;
    MPI_Win window;
    MPI_Win_allocate(sizeof *cell, 1, MPI_INFO_NULL, WORLD, &cell, &window);
    MPI_Win_lock_all(0, window);
    for (long done = 0; rank == 0 && done < repeats; done++) {
        MPI_Fetch_and_op(&one, &before, MPI_LONG, 1, 0, MPI_SUM, window);
        MPI_Win_flush(1, window);
    }
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
}

#define REPEAT(calls) for (long done = 0; done < repeats; done++) { calls; }

static void run(const char *name, long repeats)
{
    if (!strcmp(name, "ping-pong"))
        ping_pong(repeats, 1 - rank);
    else if (!strcmp(name, "any-source"))
        ping_pong(repeats, MPI_ANY_SOURCE);
    else if (!strcmp(name, "waitany"))
        REPEAT(exchange_by_waitany())
    else if (!strcmp(name, "polled"))
        REPEAT(polled_allreduce())
    else if (!strcmp(name, "master"))
        master(repeats);
    else if (!strcmp(name, "fetch-and-op"))
        fetch_and_op(repeats);
    else if (!strcmp(name, "clock"))
        REPEAT(work(); sink = MPI_Wtime())
    else if (!strcmp(name, "nobody"))
        REPEAT(MPI_Send(out, amount, MPI_BYTE, MPI_PROC_NULL, 0, WORLD))
    else if (!strcmp(name, "barrier"))
        REPEAT(MPI_Barrier(WORLD))
    else if (!strcmp(name, "bcast"))
        REPEAT(MPI_Bcast(out, amount, MPI_BYTE, done % ranks, WORLD))
    else if (!strcmp(name, "allreduce"))
        REPEAT(MPI_Allreduce(out, in, amount / 8, MPI_DOUBLE, MPI_SUM, WORLD))
    else if (!strcmp(name, "allgather"))
        REPEAT(MPI_Allgather(out, amount, MPI_BYTE, in, amount, MPI_BYTE, WORLD))
    else if (!strcmp(name, "alltoall"))
        REPEAT(MPI_Alltoall(out, amount, MPI_BYTE, in, amount, MPI_BYTE, WORLD))
    else
        MPI_Abort(WORLD, 2);
}

/* Batches grow until one takes a twentieth of the time. The first makes the connections. */
static double microseconds_each(const char *name, double seconds)
{
    long batch = 2, repeats = 0;
    run(name, batch);
    MPI_Barrier(WORLD);
    double began = MPI_Wtime(), now = began;
    while (batch > 0) {
        run(name, batch);
        MPI_Barrier(WORLD);
        repeats += batch;
        double before = now;
        now = MPI_Wtime();
        batch *= now - began >= seconds ? 0 : now - before < seconds / 20 ? 2 : 1;
        MPI_Bcast(&batch, 1, MPI_LONG, 0, WORLD);
    }
    return (now - began) / repeats * 1e6;
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    if (argc == 4) {
        amount = atoi(argv[2]);
        out = calloc(ranks, amount + 8);
        in = calloc(ranks, amount + 8);
        /* Pages of zeros would be left out of images. */
        memset(out, 0x3f, amount);
        double microseconds = microseconds_each(argv[1], atof(argv[3]));
        if (rank == 0)
            printf("%.4f\n", microseconds);
    }
    return MPI_Finalize();
}
