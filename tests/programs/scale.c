/* What must work at size. The first argument names the case, and the second is how much. Rank 0
 * prints how many seconds it took. */
#include "common.h"

/* The benchmark also builds this with Open MPI 4, which has no large counts. */
#ifdef OPEN_MPI
#define MPI_Send_c MPI_Send
#define MPI_Recv_c MPI_Recv
#define MPI_Get_count_c MPI_Get_elements_x
#endif

/* Each is matched in the order that is worst for a plain search. */
static void queues(int count, int posts_first)
{
    int *values = malloc(count * sizeof *values);
    MPI_Request *requests = malloc(count * sizeof *requests);
    for (int phase = 0; phase < 2; phase++) {
        for (int tag = 0; tag < count; tag++) {
            int last_first = count - 1 - tag;
            if (rank == 0 && phase != posts_first)
                MPI_Irecv(&values[last_first], 1, MPI_INT, 1, last_first, WORLD, &requests[tag]);
            if (rank == 1 && phase == posts_first)
                MPI_Send(&tag, 1, MPI_INT, 0, tag, WORLD);
        }
        MPI_Barrier(WORLD);
    }
    if (rank == 0)
        MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
    for (int tag = 0; rank == 0 && tag < count; tag++)
        CHECK(values[tag] == tag);
}

static void huge(MPI_Count bytes)
{
    long words = bytes / sizeof(long), *message = malloc(bytes);
    CHECK(message);
    if (rank == 1) {
        for (long word = 0; word < words; word++)
            message[word] = word;
        MPI_Send_c(message, bytes, MPI_BYTE, 0, 0, WORLD);
        return;
    }
    MPI_Status status;
    MPI_Count received;
    MPI_Recv_c(message, bytes, MPI_BYTE, 1, 0, WORLD, &status);
    MPI_Get_count_c(&status, MPI_BYTE, &received);
    CHECK(received == bytes);
    for (long word = 0; word < words; word++)
        CHECK(message[word] == word);
}

static void crowd(int rounds)
{
    for (int round = 0, sum, passed; round < rounds; round++) {
        MPI_Request request;
        MPI_Iallreduce(&round, &sum, 1, MPI_INT, MPI_SUM, WORLD, &request);
        MPI_Sendrecv(&rank, 1, MPI_INT, (rank + 1) % ranks, 0, &passed, 1, MPI_INT,
                     (rank + ranks - 1) % ranks, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(sum == round * ranks && (passed + 1) % ranks == rank);
        MPI_Barrier(WORLD);
    }
}

static void counter(long additions)
{
    long cell = 0, one = 1, before;
    MPI_Win window;
    MPI_Win_create(&cell, sizeof cell, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_lock_all(0, window);
    for (long done = 0; rank == 0 && done < additions; done++) {
        MPI_Fetch_and_op(&one, &before, MPI_LONG, 1, 0, MPI_SUM, window);
        MPI_Win_flush(1, window);
        CHECK(before == done);
    }
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
}

int main(int argc, char **argv)
{
    begin();
    CHECK(argc == 3);
    long amount = atol(argv[2]);
    MPI_Barrier(WORLD);
    double began = MPI_Wtime();
    if (!strcmp(argv[1], "huge"))
        huge(amount);
    else if (!strcmp(argv[1], "crowd"))
        crowd(amount);
    else if (!strcmp(argv[1], "counter"))
        counter(amount);
    else
        queues(amount, !strcmp(argv[1], "posted"));
    if (rank == 0)
        printf("%f\n", MPI_Wtime() - began);
    return MPI_Finalize();
}
