/* Bad arguments give the standard's classes through the right handler. For two ranks. */
#include "common.h"

static int raised;

static void note(MPI_Comm *comm, int *code, ...)
{
    CHECK(*comm == WORLD);
    raised = *code;
}

/* Raised on the world's handler. */
#define RAISES(class, call) CHECK((raised = 0, call) == MPI_ERR_##class && raised == MPI_ERR_##class)
/* Returned by the handler of a window or a file. */
#define RETURNS(class, call) CHECK((raised = 0, call) == MPI_ERR_##class && !raised)

static int cells[4], number;
static MPI_Request request;

static void messages(void)
{
    RAISES(COMM, MPI_Send(cells, 1, MPI_INT, 0, 0, MPI_INT));
    RAISES(TYPE, MPI_Send(cells, 1, WORLD, 0, 0, WORLD));
    RAISES(BUFFER, MPI_Send(NULL, 1, MPI_INT, 0, 0, WORLD));
    RAISES(BUFFER, MPI_Bsend(cells, 1, MPI_INT, 0, 0, WORLD));
    RAISES(COUNT, MPI_Send_c(cells, 1L << 62, MPI_INT, 0, 0, WORLD));
    RAISES(ARG, MPI_Irecv(cells, 1, MPI_INT, 0, 0, WORLD, NULL));
    RAISES(REQUEST, MPI_Wait(&(MPI_Request){12345}, MPI_STATUS_IGNORE));
    RAISES(REQUEST, MPI_Mrecv(cells, 1, MPI_INT, &(MPI_Message){7}, MPI_STATUS_IGNORE));
    MPI_Recv_init(cells, 1, MPI_INT, rank, 0, WORLD, &request);
    MPI_Start(&request);
    RAISES(REQUEST, MPI_Start(&request));
    MPI_Send(&cells[2], 2, MPI_INT, rank, 0, WORLD);
    MPI_Status status;
    RAISES(IN_STATUS, MPI_Waitall(1, &request, &status));
    CHECK(status.MPI_ERROR == MPI_ERR_TRUNCATE);
    RAISES(ROOT, MPI_Ibcast(cells, 1, MPI_INT, ranks, WORLD, &request));
    RAISES(OP, MPI_Allreduce(MPI_IN_PLACE, cells, 1, MPI_FLOAT, MPI_BXOR, WORLD));
    RAISES(ARG, MPI_Alltoallv(cells, NULL, NULL, MPI_INT, cells, NULL, NULL, MPI_INT, WORLD));
    RAISES(TOPOLOGY, MPI_Neighbor_allgather(cells, 1, MPI_INT, cells, 1, MPI_INT, WORLD));
}

static void objects(void)
{
    MPI_Datatype made, copy;
    MPI_Type_contiguous(2, MPI_INT, &made);
    RAISES(TYPE, MPI_Send(cells, 1, made, 0, 0, WORLD));
    RAISES(COUNT, MPI_Type_vector(-1, 1, 1, MPI_INT, &copy));
    RAISES(COUNT, MPI_Type_create_hvector(1 << 30, 1, 1L << 50, made, &copy));
    RAISES(ARG, MPI_Type_create_subarray(1, (int[]){4}, (int[]){3}, (int[]){2}, MPI_ORDER_C, made, &copy));
    RAISES(TRUNCATE, MPI_Pack(cells, 2, MPI_INT, &number, 4, &(int){0}, WORLD));
    copy = made;
    MPI_Type_free(&made);
    RAISES(TYPE, MPI_Type_size(copy, &number));
    for (made = MPI_INT, raised = 0; !raised; made = copy)
        MPI_Type_dup(made, &copy);
    CHECK(raised == MPI_ERR_TYPE);

    MPI_Group group;
    MPI_Comm comm;
    MPI_Comm_group(WORLD, &group);
    RAISES(RANK, MPI_Group_incl(group, 2, (int[]){1, 1}, &(MPI_Group){0}));
    RAISES(ARG, MPI_Group_range_incl(group, 1, (int[][3]){{0, 1, 0}}, &group));
    RAISES(ARG, MPI_Cart_create(WORLD, 1, (int[]){3}, (int[]){0}, 0, &comm));
    RAISES(DIMS, MPI_Dims_create(7, 2, (int[]){2, 0}));
    RAISES(COMM, MPI_Intercomm_merge(WORLD, 0, &comm));
    RAISES(KEYVAL, MPI_Comm_set_attr(WORLD, MPI_TAG_UB, cells));
    RAISES(INFO, MPI_Info_set(MPI_INFO_NULL, "key", "value"));
    RAISES(NO_MEM, MPI_Alloc_mem(1L << 60, MPI_INFO_NULL, &(void *){NULL}));
}

static void windows(void)
{
    MPI_Win window;
    RAISES(SIZE, MPI_Win_allocate_shared(-8, 1, MPI_INFO_NULL, WORLD, &(void *){NULL}, &window));
    MPI_Win_create(cells, sizeof cells, sizeof *cells, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_set_errhandler(window, MPI_ERRORS_RETURN);
    RETURNS(RMA_SYNC, MPI_Put(&number, 1, MPI_INT, 0, 0, 1, MPI_INT, window));
    RETURNS(RMA_SYNC, MPI_Win_unlock(0, window));
    RETURNS(LOCKTYPE, MPI_Win_lock(0, 0, 0, window));
    RETURNS(RMA_FLAVOR, MPI_Win_attach(window, cells, 4));
    MPI_Win_lock_all(0, window);
    RETURNS(RMA_RANGE, MPI_Put(&number, 1, MPI_INT, 0, 4, 1, MPI_INT, window));
    RETURNS(RMA_SYNC, MPI_Win_free(&window));
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);

    /* Only the target knows what is attached. */
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
    MPI_Win_set_errhandler(window, MPI_ERRORS_RETURN);
    MPI_Win_lock_all(0, window);
    for (int target = 0; target < 2; target++) {
        MPI_Put(&number, 1, MPI_INT, target, (MPI_Aint)cells, 1, MPI_INT, window);
        RETURNS(RMA_RANGE, MPI_Win_flush(target, window));
    }
    MPI_Get(&number, 1, MPI_INT, !rank, 8, 1, MPI_INT, window);
    RETURNS(RMA_RANGE, MPI_Win_unlock_all(window));
    MPI_Win_free(&window);
}

/* A representation in which an int takes one byte. */
static int one_byte(MPI_Datatype datatype, MPI_Aint *extent, void *state)
{
    *extent = 1;
    return datatype == MPI_INT && !state ? MPI_SUCCESS : MPI_ERR_TYPE;
}

static int narrow(void *ints, MPI_Datatype datatype, int count, void *bytes, MPI_Offset start, void *state)
{
    for (int at = 0; at < count; at++)
        ((char *)bytes)[at] = ((int *)ints)[start + at];
    return one_byte(datatype, &start, state);
}

static int widen(void *ints, MPI_Datatype datatype, int count, void *bytes, MPI_Offset start, void *state)
{
    for (int at = 0; at < count; at++)
        ((int *)ints)[start + at] = ((char *)bytes)[at];
    return one_byte(datatype, &start, state);
}

static void files(void)
{
    MPI_File file;
    int creating = MPI_MODE_RDWR | MPI_MODE_CREATE | MPI_MODE_EXCL;
    RETURNS(NO_SUCH_FILE, MPI_File_open(WORLD, "no/such", creating, MPI_INFO_NULL, &file));
    RETURNS(BAD_FILE, MPI_File_open(WORLD, ".", MPI_MODE_RDONLY, MPI_INFO_NULL, &file));
    RETURNS(AMODE, MPI_File_open(WORLD, "file", MPI_MODE_CREATE, MPI_INFO_NULL, &file));
    RETURNS(NOT_SAME, MPI_File_open(WORLD, "file", rank ? creating : MPI_MODE_RDWR, MPI_INFO_NULL, &file));
    RETURNS(FILE, MPI_File_sync((MPI_File)cells));
    MPI_File_open(WORLD, "file", creating, MPI_INFO_NULL, &file);
    RETURNS(FILE_EXISTS, MPI_File_open(WORLD, "file", creating, MPI_INFO_NULL, &(MPI_File){0}));
    RETURNS(ARG, MPI_File_write_at(file, -1, cells, 1, MPI_INT, MPI_STATUS_IGNORE));
    RETURNS(UNSUPPORTED_DATAREP, MPI_File_set_view(file, 0, MPI_INT, MPI_INT, "small", MPI_INFO_NULL));

    MPI_Register_datarep("small", widen, narrow, one_byte, NULL);
    RETURNS(CONVERSION, MPI_File_set_view(file, 0, MPI_LONG, MPI_LONG, "small", MPI_INFO_NULL));
    MPI_File_set_view(file, 0, MPI_INT, MPI_INT, "small", MPI_INFO_NULL);
    MPI_File_write_ordered(file, &(int){rank + 5}, 1, MPI_INT, MPI_STATUS_IGNORE);
    MPI_Barrier(WORLD);
    MPI_Status status;
    MPI_File_read(file, cells, 4, MPI_INT, &status);
    MPI_Get_count(&status, MPI_INT, &number);
    CHECK(number == 2 && cells[0] == 5 && cells[1] == 6);
    MPI_File_close(&file);

    MPI_File_open(WORLD, "file", MPI_MODE_RDONLY, MPI_INFO_NULL, &file);
    RETURNS(READ_ONLY, MPI_File_write(file, cells, 1, MPI_INT, MPI_STATUS_IGNORE));
    MPI_File_set_atomicity(file, 1);
    RETURNS(NO_MEM, MPI_File_read_c(file, cells, 1L << 50, MPI_INT, MPI_STATUS_IGNORE));
    MPI_Barrier(WORLD);
    CHECK(rank != 0 || (rename("file", "moved") == 0 && fclose(fopen("file", "w")) == 0));
    MPI_Barrier(WORLD);
    RETURNS(IO, MPI_File_read(file, cells, 1, MPI_INT, MPI_STATUS_IGNORE));
    MPI_File_close(&file);
}

int main(void)
{
    begin();
    MPI_Errhandler handler;
    MPI_Comm_create_errhandler(note, &handler);
    MPI_Comm_set_errhandler(WORLD, handler);
    MPI_Errhandler_free(&handler);
    messages();
    objects();
    windows();
    files();
    if (rank == 0)
        printf("all checks passed\n");
    return MPI_Finalize();
}
