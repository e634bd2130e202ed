/* Checks sends, receives, probes, requests and their errors against the standard. Needs two ranks. */
#include "common.h"

static int next, previous;

static int class_of(int code)
{
    int class;
    MPI_Error_class(code, &class);
    return class;
}

static int count_of(MPI_Status *status, MPI_Datatype type)
{
    int count;
    MPI_Get_count(status, type, &count);
    return count;
}

static void sizes_round_a_piece(void)
{
    static const int sizes[] = {0, 1, 65535, 65536, 65537, 3000000};
    for (int i = 0; i < 6; i++) {
        unsigned char *out = malloc(sizes[i] + 1), *in = calloc(sizes[i] + 1, 1);
        for (int at = 0; at < sizes[i]; at++)
            out[at] = (at + rank) % 251;
        MPI_Status status;
        MPI_Sendrecv(out, sizes[i], MPI_BYTE, next, i, in, sizes[i] + 1, MPI_BYTE, previous,
                     MPI_ANY_TAG, WORLD, &status);
        CHECK(status.MPI_TAG == i && status.MPI_SOURCE == previous);
        CHECK(count_of(&status, MPI_BYTE) == sizes[i] && in[sizes[i]] == 0);
        for (int at = 0; at < sizes[i]; at++)
            CHECK(in[at] == (at + previous) % 251);
        free(out);
        free(in);
    }
}

static void order_and_tags(void)
{
    MPI_Request sends[4];
    int values[] = {0, 1, 2, 3}, got;
    for (int i = 0; i < 4; i++)
        MPI_Isend(&values[i], 1, MPI_INT, next, i % 2, WORLD, &sends[i]);
    static const int tags[] = {1, MPI_ANY_TAG, 1, 0}, expected[] = {1, 0, 3, 2};
    for (int i = 0; i < 4; i++) {
        MPI_Recv(&got, 1, MPI_INT, previous, tags[i], WORLD, MPI_STATUS_IGNORE);
        CHECK(got == expected[i]);
    }
    MPI_Waitall(4, sends, MPI_STATUSES_IGNORE);
    CHECK(sends[3] == MPI_REQUEST_NULL);

    got = rank;
    MPI_Sendrecv_replace(&got, 1, MPI_INT, next, 0, previous, 0, WORLD, MPI_STATUS_IGNORE);
    CHECK(got == previous);
    MPI_Sendrecv(&rank, 1, MPI_INT, 0, 0, &got, 1, MPI_INT, 0, 0, MPI_COMM_SELF, MPI_STATUS_IGNORE);
    CHECK(got == rank);
    MPI_Status status;
    MPI_Recv(&got, 1, MPI_INT, MPI_PROC_NULL, 0, WORLD, &status);
    CHECK(status.MPI_SOURCE == MPI_PROC_NULL && count_of(&status, MPI_INT) == 0);
}

static void synchronous_sends(void)
{
    MPI_Request send, receive;
    int done, got;
    MPI_Issend(&rank, 1, MPI_INT, next, 0, WORLD, &send);
    MPI_Probe(previous, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Barrier(WORLD);
    MPI_Test(&send, &done, MPI_STATUS_IGNORE);
    CHECK(!done);
    MPI_Barrier(WORLD);
    MPI_Recv(&got, 1, MPI_INT, MPI_ANY_SOURCE, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Wait(&send, MPI_STATUS_IGNORE);
    CHECK(got == previous);
    MPI_Irecv(&got, 1, MPI_INT, rank, 1, WORLD, &receive);
    MPI_Ssend(&rank, 1, MPI_INT, rank, 1, WORLD);
    MPI_Wait(&receive, MPI_STATUS_IGNORE);
    CHECK(got == rank);
}

static void probes(void)
{
    MPI_Request sends[2], receive;
    MPI_Message first, second;
    MPI_Status status;
    int values[] = {10, 11, 12}, got[2], found;
    MPI_Iprobe(MPI_ANY_SOURCE, 7, WORLD, &found, &status);
    CHECK(!found);
    MPI_Isend(values, 2, MPI_INT, next, 5, WORLD, &sends[0]);
    MPI_Isend(values + 2, 1, MPI_INT, next, 5, WORLD, &sends[1]);
    MPI_Mprobe(MPI_ANY_SOURCE, 5, WORLD, &first, &status);
    CHECK(count_of(&status, MPI_INT) == 2 && status.MPI_SOURCE == previous);
    for (found = 0; !found;)
        MPI_Improbe(previous, 5, WORLD, &found, &second, &status);
    CHECK(count_of(&status, MPI_INT) == 1 && count_of(&status, MPI_DOUBLE) == MPI_UNDEFINED);
    MPI_Mrecv(got, 2, MPI_INT, &second, &status);
    CHECK(got[0] == 12 && second == MPI_MESSAGE_NULL);
    MPI_Imrecv(got, 2, MPI_INT, &first, &receive);
    MPI_Wait(&receive, &status);
    CHECK(got[0] == 10 && got[1] == 11 && status.MPI_TAG == 5);
    MPI_Waitall(2, sends, MPI_STATUSES_IGNORE);
}

static void completions(void)
{
    MPI_Request requests[4] = {MPI_REQUEST_NULL}, send;
    MPI_Status statuses[4];
    int got[4], places[4], place, count, flag;
    for (int tag = 1; tag < 4; tag++)
        MPI_Irecv(&got[tag], 1, MPI_INT, previous, tag, WORLD, &requests[tag]);
    MPI_Isend(&rank, 1, MPI_INT, next, 2, WORLD, &send);
    MPI_Request_free(&send);
    MPI_Waitany(4, requests, &place, statuses);
    CHECK(place == 2 && got[2] == previous);
    MPI_Testall(4, requests, &flag, statuses);
    CHECK(!flag);
    MPI_Testany(4, requests, &place, &flag, statuses);
    CHECK(!flag && place == MPI_UNDEFINED);
    MPI_Testsome(4, requests, &count, places, statuses);
    CHECK(count == 0);
    MPI_Barrier(WORLD);
    MPI_Rsend(&rank, 1, MPI_INT, next, 3, WORLD);
    for (flag = 0; !flag;)
        MPI_Request_get_status(requests[3], &flag, statuses);
    MPI_Waitsome(4, requests, &count, places, statuses);
    CHECK(count == 1 && places[0] == 3 && statuses[0].MPI_TAG == 3);
    MPI_Cancel(&requests[1]);
    MPI_Wait(&requests[1], statuses);
    MPI_Test_cancelled(statuses, &flag);
    CHECK(flag);
    MPI_Waitsome(4, requests, &count, places, statuses);
    CHECK(count == MPI_UNDEFINED);
}

static void errors(void)
{
    MPI_Request requests[2];
    MPI_Status statuses[2];
    int values[3] = {1, 2, 3}, got[2] = {0, -1};
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    CHECK(class_of(MPI_Send(values, 1, MPI_INT, ranks, 0, WORLD)) == MPI_ERR_RANK);
    CHECK(class_of(MPI_Recv(got, 1, MPI_INT, -9, 0, WORLD, statuses)) == MPI_ERR_RANK);
    CHECK(class_of(MPI_Send(values, -1, MPI_INT, next, 0, WORLD)) == MPI_ERR_COUNT);
    CHECK(class_of(MPI_Send(values, 1, MPI_INT, next, -1, WORLD)) == MPI_ERR_TAG);
    CHECK(class_of(MPI_Recv(got, 1, MPI_INT, next, -7, WORLD, statuses)) == MPI_ERR_TAG);
    CHECK(class_of(MPI_Send(values, 1, MPI_DATATYPE_NULL, next, 0, WORLD)) == MPI_ERR_TYPE);
    CHECK(class_of(MPI_Send(NULL, 1, MPI_INT, next, 0, WORLD)) == MPI_ERR_BUFFER);
    CHECK(class_of(MPI_Send(values, 1, MPI_INT, next, 0, MPI_COMM_NULL)) == MPI_ERR_COMM);
    CHECK(class_of(MPI_Bcast(values, 1, MPI_INT, ranks, WORLD)) == MPI_ERR_ROOT);
    CHECK(class_of(MPI_Allreduce(values, got, 1, MPI_FLOAT, MPI_BXOR, WORLD)) == MPI_ERR_OP);

    for (int i = 0; i < 2; i++)
        MPI_Send(values, 3, MPI_INT, next, 8, WORLD);
    CHECK(class_of(MPI_Recv(got, 1, MPI_INT, previous, 8, WORLD, statuses)) == MPI_ERR_TRUNCATE);
    CHECK(got[1] == -1);
    MPI_Irecv(got, 1, MPI_INT, MPI_PROC_NULL, 8, WORLD, &requests[0]);
    MPI_Irecv(got, 1, MPI_INT, previous, 8, WORLD, &requests[1]);
    CHECK(class_of(MPI_Waitall(2, requests, statuses)) == MPI_ERR_IN_STATUS);
    CHECK(statuses[0].MPI_ERROR == MPI_SUCCESS && class_of(statuses[1].MPI_ERROR) == MPI_ERR_TRUNCATE);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

int main(int argc, char **argv)
{
    begin();
    next = (rank + 1) % ranks;
    previous = (rank + ranks - 1) % ranks;
    void (*parts[])(void) = {sizes_round_a_piece, order_and_tags, synchronous_sends, probes, completions, errors};
    /* With an argument, it goes on until that file is made. */
    for (int more = 1; more;) {
        for (int i = 0; i < 6; i++) {
            parts[i]();
            MPI_Barrier(WORLD);
        }
        more = argc > 1 && agree_to_go_on(argv[1]);
    }
    if (rank == 0)
        puts("all checks passed");
    return MPI_Finalize();
}
