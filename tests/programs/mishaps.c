/* After an error, MPI is still in working order. For five ranks. */
#include <stdint.h>

#include "common.h"

static int class_of(int code)
{
    int class;
    MPI_Error_class(code, &class);
    return class;
}

#define FAILS(class, call) CHECK(class_of(call) == MPI_ERR_##class)

static void check_in_step(void)
{
    static int round;
    int sum = ++round;
    CHECK(MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, WORLD) == MPI_SUCCESS && sum == round * ranks);
}

/* One rank's check refuses the call for its `count`. Then all make it rightly. */
#define RETRIED(call)                                                                 \
    for (int culprit = 0; culprit < ranks; culprit++) {                               \
        int count = -1;                                                               \
        if (rank == culprit)                                                          \
            FAILS(COUNT, call);                                                       \
        count = 1;                                                                    \
        CHECK((call) == MPI_SUCCESS && !MPI_Wait(&request, MPI_STATUS_IGNORE));       \
        check_in_step();                                                              \
    }

static void refused_collectives(void)
{
    int out[5] = {rank, rank, rank, rank, rank}, in[5], ones[5] = {1, 1, 1, 1, 1}, places[5] = {0, 1, 2, 3, 4};
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Comm circle;
    MPI_Cart_create(WORLD, 1, &ranks, ones, 0, &circle);
    RETRIED(MPI_Bcast(in, count, MPI_INT, 1, WORLD));
    RETRIED(MPI_Ibcast(in, count, MPI_INT, 1, WORLD, &request));
    RETRIED(MPI_Reduce(out, in, count, MPI_INT, MPI_SUM, 1, WORLD));
    CHECK(rank != 1 || in[0] == 10);
    RETRIED(MPI_Iallreduce(out, in, count, MPI_INT, MPI_SUM, WORLD, &request));
    RETRIED(MPI_Scan(out, in, count, MPI_INT, MPI_SUM, WORLD));
    CHECK(in[0] == rank * (rank + 1) / 2);
    RETRIED(MPI_Exscan(out, in, count, MPI_INT, MPI_SUM, WORLD));
    RETRIED(MPI_Reduce_scatter_block(out, in, count, MPI_INT, MPI_SUM, WORLD));
    RETRIED(MPI_Gather(out, count, MPI_INT, in, 1, MPI_INT, 2, WORLD));
    RETRIED(MPI_Scatter(out, 1, MPI_INT, in, count, MPI_INT, 2, WORLD));
    RETRIED(MPI_Allgather(out, 1, MPI_INT, in, count, MPI_INT, WORLD));
    RETRIED(MPI_Allgatherv(out, count, MPI_INT, in, ones, places, MPI_INT, WORLD));
    RETRIED(MPI_Alltoall(out, 1, MPI_INT, in, count, MPI_INT, WORLD));
    RETRIED(MPI_Alltoallv(out, ones, places, MPI_INT, in, ((int[]){1, 1, 1, 1, count}), places, MPI_INT, WORLD));
    CHECK(!memcmp(in, places, sizeof in));
    RETRIED(MPI_Neighbor_allgather(out, 1, MPI_INT, in, count, MPI_INT, circle));
    CHECK(in[0] == (rank + 4) % 5 && in[1] == (rank + 1) % 5);
#ifndef OPEN_MPI
    if (rank == 0)
        FAILS(BUFFER, MPI_Reduce(out, out, 1, MPI_INT, MPI_SUM, 0, WORLD));
#endif
    check_in_step();
}

/* A rank whose buffer is too short strands nobody behind it, and nobody takes a part for the whole. */
static void truncated_collectives(void)
{
    for (int count = 6; count < 1000000; count *= 400) {
        long *cells = calloc(count, sizeof *cells);
        for (int culprit = 1; culprit < ranks; culprit++) {
            cells[count - 1] = rank == 0;
            int code = MPI_Bcast(cells, rank == culprit ? 2 : count, MPI_LONG, 0, WORLD);
            CHECK(rank == culprit ? code != MPI_SUCCESS : code != MPI_SUCCESS || cells[count - 1] == 1);
            check_in_step();
        }
        free(cells);
    }
}

/* The call has begun at a rank whose room is too small, so the next one must not get its data. */
static void short_receives(void)
{
    int out[2 * 8], in[2 * 8];
    for (int kind = 0; kind < 3; kind++)
        for (int round = 0; round < 2; round++) {
            int room = round == 0 && rank == 1 ? 1 : 2;
            for (int i = 0; i < 2 * ranks; i++)
                out[i] = 100 * round + rank;
            int code = kind == 0   ? MPI_Gather(out, 2, MPI_INT, in, room, MPI_INT, 1, WORLD)
                       : kind == 1 ? MPI_Allgather(out, 2, MPI_INT, in, room, MPI_INT, WORLD)
                                   : MPI_Alltoall(out, 2, MPI_INT, in, room, MPI_INT, WORLD);
            CHECK(room == 1 ? code != MPI_SUCCESS : code == MPI_SUCCESS || round == 0);
            for (int i = 0; code == MPI_SUCCESS && (kind > 0 || rank == 1) && i < 2 * ranks; i++)
                CHECK(in[i] == 100 * round + i / 2);
        }
    char letter = rank == 0 ? 'A' : '?';
    CHECK(MPI_Bcast(&letter, rank != 2, MPI_CHAR, 0, WORLD) != MPI_SUCCESS || letter == 'A');
}

static int refuse_comm(MPI_Comm comm, int key, void *state, void *in, void *out, int *keep)
{
    (void)comm, (void)key, (void)state, (void)in, (void)out, (void)keep;
    return MPI_ERR_OTHER;
}

static int refuse_type(MPI_Datatype type, int key, void *state, void *in, void *out, int *keep)
{
    (void)type;
    return refuse_comm(WORLD, key, state, in, out, keep);
}

static void forgive(MPI_Comm *comm, int *code, ...)
{
    (void)comm;
    *code = MPI_SUCCESS;
}

static void handles_and_handlers(void)
{
    MPI_Comm comm, new_comm = WORLD;
    MPI_Datatype type, new_type = MPI_INT;
    MPI_Errhandler handler;
    MPI_Aint lower, extent;
    int key;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_create_keyval(refuse_comm, MPI_COMM_NULL_DELETE_FN, &key, NULL);
    MPI_Comm_set_attr(comm, key, NULL);
    CHECK(MPI_Comm_dup(comm, &new_comm) != MPI_SUCCESS && new_comm == MPI_COMM_NULL);
    MPI_Request request;
    if (rank != 0)
        MPI_Comm_delete_attr(comm, key);
    CHECK((MPI_Comm_idup(comm, &new_comm, &request) == MPI_SUCCESS) == (rank != 0));
    CHECK(rank == 0 || MPI_Wait(&request, MPI_STATUS_IGNORE) == MPI_SUCCESS);
    FAILS(NO_MEM, MPI_Win_allocate(rank == 1 ? 1L << 60 : 8, 1, MPI_INFO_NULL, comm, &(void *){NULL}, &(MPI_Win){0}));
    MPI_Comm_create_errhandler(forgive, &handler);
    MPI_Comm_set_errhandler(comm, handler);
    CHECK(MPI_Send(&key, 1, MPI_INT, 99, 0, comm) == MPI_SUCCESS);

    /* An empty block adds nothing, wherever it lies. */
    CHECK(!MPI_Type_create_hindexed(2, (int[]){0, 2}, (MPI_Aint[]){INTPTR_MAX, 8}, MPI_DOUBLE, &type));
    MPI_Type_get_extent(type, &lower, &extent);
    CHECK(lower == 8 && extent == 16);
    MPI_Type_create_keyval(refuse_type, MPI_TYPE_NULL_DELETE_FN, &key, NULL);
    MPI_Type_set_attr(type, key, NULL);
    CHECK(MPI_Type_dup(type, &new_type) != MPI_SUCCESS && new_type == MPI_DATATYPE_NULL);
}

static void views(void)
{
    MPI_File file;
    MPI_File_open(WORLD, "view", MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &file);
    int places[][2] = {{6, 0}, {0, 2}, {0, 4}};
    for (int i = 0; i < 3; i++) {
        MPI_Datatype type;
        MPI_Type_create_indexed_block(2, 4, places[i], MPI_SHORT, &type);
        MPI_Type_commit(&type);
        CHECK((MPI_File_set_view(file, 0, MPI_SHORT, type, "native", MPI_INFO_NULL) == MPI_SUCCESS) == (i == 2));
    }
    MPI_File_close(&file);
}

static void windows(void)
{
    float cell = 1, was;
    char value[64];
    int is_set;
    MPI_Win window;
    MPI_Group self;
    MPI_Info hints;
    MPI_Win_create(&cell, sizeof cell, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_set_errhandler(window, MPI_ERRORS_RETURN);
    MPI_Win_get_info(window, &hints);
    MPI_Info_get(hints, "accumulate_ordering", sizeof value - 1, value, &is_set);
    CHECK(is_set && !strcmp(value, "rar,raw,war,waw"));
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, rank, 0, window);
    FAILS(TYPE, MPI_Compare_and_swap(&(float){2}, &(float){1}, &was, MPI_FLOAT, rank, 0, window));
    MPI_Win_unlock(rank, window);
    MPI_Comm_group(MPI_COMM_SELF, &self);
    MPI_Win_post(self, 0, window);
    MPI_Win_start(self, 0, window);
    FAILS(RMA_SYNC, MPI_Win_lock(MPI_LOCK_SHARED, rank, 0, window));
    MPI_Win_complete(window);
    MPI_Win_wait(window);
    MPI_Barrier(WORLD);

    /* Rank 1 keeps its shared lock until rank 3 has had one too, and rank 2 asks for an exclusive one in between. */
    if (rank == 1 || rank == 3) {
        if (rank == 3) {
            MPI_Recv(NULL, 0, MPI_INT, 2, 0, WORLD, MPI_STATUS_IGNORE);
            usleep(100000);
        }
        MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
        MPI_Get(&was, 1, MPI_FLOAT, 0, 0, 1, MPI_FLOAT, window);
        MPI_Win_flush(0, window);
        MPI_Send(NULL, 0, MPI_INT, rank == 1 ? 2 : 1, 0, WORLD);
        if (rank == 1)
            MPI_Recv(NULL, 0, MPI_INT, 3, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Win_unlock(0, window);
        CHECK(was == 1);
    } else if (rank == 2) {
        MPI_Recv(NULL, 0, MPI_INT, 1, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Send(NULL, 0, MPI_INT, 3, 0, WORLD);
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
        MPI_Put(&(float){2}, 1, MPI_FLOAT, 0, 0, 1, MPI_FLOAT, window);
        MPI_Win_unlock(0, window);
    }
    MPI_Win_free(&window);
    CHECK(rank != 0 || cell == 2);
}

int main(void)
{
    begin();
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    refused_collectives();
    truncated_collectives();
    short_receives();
    handles_and_handlers();
    views();
    windows();
    if (rank == 0)
        puts("all checks passed");
    return MPI_Finalize();
}
