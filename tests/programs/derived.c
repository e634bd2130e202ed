/* Derived datatypes where data really move: in messages, reductions, windows and files. For three
 * ranks or more. */
#include <stddef.h>

#include "common.h"

enum { SIDE = 200 };

/* x -> scale * x + shift. Composing these does not commute. */
struct map {
    char unused;
    long scale;
    int shift;
};

static void compose(void *lower, void *higher, int *count, MPI_Datatype *datatype)
{
    int size;
    MPI_Type_size(*datatype, &size);
    CHECK(size == sizeof(long) + sizeof(int));
    struct map *first = lower, *second = higher;
    for (int at = 0; at < *count; at++) {
        second[at].shift += second[at].scale * first[at].shift;
        second[at].scale *= first[at].scale;
    }
}

static void reduce_in_order(void)
{
    MPI_Datatype fields, datatype;
    MPI_Aint places[] = {offsetof(struct map, scale), offsetof(struct map, shift)};
    MPI_Type_create_struct(2, (int[]){1, 1}, places, (MPI_Datatype[]){MPI_LONG, MPI_INT}, &fields);
    MPI_Type_create_resized(fields, 0, sizeof(struct map), &datatype);
    MPI_Type_commit(&datatype);
    MPI_Type_free(&fields);
    MPI_Op operation;
    MPI_Op_create(compose, 0, &operation);

    struct map own[2] = {{0, 2, rank}, {0, 3, 1}}, all[2] = {{'u', 0, 0}}, so_far[2], at_root[2];
    MPI_Request requests[3];
    MPI_Iallreduce(own, all, 2, datatype, operation, WORLD, &requests[0]);
    MPI_Iscan(own, so_far, 2, datatype, operation, WORLD, &requests[1]);
    MPI_Ireduce(own, at_root, 2, datatype, operation, 1, WORLD, &requests[2]);
    MPI_Waitall(3, requests, MPI_STATUSES_IGNORE);
    int shift = 0;
    for (int other = 0; other < ranks; other++) {
        shift = 2 * shift + other;
        CHECK(other != rank || so_far[0].shift == shift);
    }
    CHECK(all[0].shift == shift && all[0].scale == 1L << ranks && all[0].unused == 'u');
    CHECK(rank != 1 || at_root[0].shift == shift);
    MPI_Op_free(&operation);
    MPI_Type_free(&datatype);
}

/* Its pieces end in the middle of columns. */
static void transpose(void)
{
    static double sent[SIDE][SIDE], received[SIDE][SIDE];
    MPI_Datatype column, narrow;
    MPI_Type_vector(SIDE, 1, SIDE, MPI_DOUBLE, &column);
    MPI_Type_create_resized(column, 0, sizeof(double), &narrow);
    MPI_Type_commit(&narrow);
    for (int cell = 0; cell < SIDE * SIDE; cell++)
        sent[cell / SIDE][cell % SIDE] = cell + rank;
    int from = (rank + ranks - 1) % ranks, count;
    MPI_Status status;
    MPI_Sendrecv(sent, SIDE * SIDE - 1, MPI_DOUBLE, (rank + 1) % ranks, 0, received, SIDE, narrow,
                 from, 0, WORLD, &status);
    for (int cell = 0; cell < SIDE * SIDE - 1; cell++)
        CHECK(received[cell % SIDE][cell / SIDE] == cell + from);
    MPI_Get_count(&status, narrow, &count);
    CHECK(count == MPI_UNDEFINED);
    MPI_Get_elements(&status, narrow, &count);
    CHECK(count == SIDE * SIDE - 1 && received[SIDE - 1][SIDE - 1] == 0);
    MPI_Type_free(&narrow);
    MPI_Type_free(&column);
}

static void from_bottom(void)
{
    int number = rank;
    long double wide = rank + 0.5L;
    MPI_Aint places[2];
    MPI_Get_address(&number, &places[0]);
    MPI_Get_address(&wide, &places[1]);
    MPI_Datatype both;
    MPI_Type_create_struct(2, (int[]){1, 1}, places, (MPI_Datatype[]){MPI_INT, MPI_LONG_DOUBLE}, &both);
    MPI_Type_commit(&both);
    MPI_Bcast(MPI_BOTTOM, 1, both, 2, WORLD);
    CHECK(number == 2 && wide == 2.5L);
    MPI_Type_free(&both);
}

/* Communicators that are made at once, in different orders, must not share their messages. */
static void duplicate_at_once(void)
{
    MPI_Comm parents[2] = {WORLD}, copies[2];
    MPI_Request requests[2];
    MPI_Comm_split(WORLD, 0, -rank, &parents[1]);
    for (int turn = 0, which = rank % 2; turn < 2; turn++, which = !which)
        MPI_Comm_idup(parents[which], &copies[which], &requests[which]);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    int sent[] = {0, 1}, received, own[] = {rank, ranks - 1 - rank};
    for (int which = 0; which < 2; which++)
        MPI_Isend(&sent[which], 1, MPI_INT, own[which], 0, copies[which], &requests[which]);
    for (int which = 1; which >= 0; which--) {
        MPI_Recv(&received, 1, MPI_INT, MPI_ANY_SOURCE, 0, copies[which], MPI_STATUS_IGNORE);
        CHECK(received == which);
    }
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
}

static void accumulate_into_a_dynamic_window(void)
{
    int cells[6] = {0}, added[3] = {1, 2, 3};
    MPI_Win window;
    MPI_Aint address;
    MPI_Datatype alternate;
    MPI_Type_vector(3, 1, 2, MPI_INT, &alternate);
    MPI_Type_commit(&alternate);
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
    MPI_Win_attach(window, cells, sizeof cells);
    MPI_Get_address(&cells[1], &address);
    MPI_Bcast(&address, 1, MPI_AINT, 1, WORLD);
    MPI_Win_fence(0, window);
    MPI_Accumulate(added, 3, MPI_INT, 1, address, 1, alternate, MPI_SUM, window);
    MPI_Win_fence(0, window);
    for (int at = 0; at < 6; at++)
        CHECK(cells[at] == (rank == 1 && at % 2 ? ranks * (at + 1) / 2 : 0));
    MPI_Win_detach(window, cells);
    MPI_Win_free(&window);
    MPI_Type_free(&alternate);
}

/* Each rank writes its cyclic share of a matrix, and reads a block of it back. */
static void through_a_file(const char *representation)
{
    enum { ROWS = 7, COLUMNS = 11 };
    int own[ROWS * COLUMNS], count = 0, block[2][3];
    for (int cell = 0; cell < ROWS * COLUMNS; cell++)
        if (cell % COLUMNS / 2 % ranks == rank)
            own[count++] = cell;
    MPI_Datatype share, part;
    int sizes[] = {ROWS, COLUMNS}, ways[] = {MPI_DISTRIBUTE_NONE, MPI_DISTRIBUTE_CYCLIC};
    MPI_Type_create_darray(ranks, rank, 2, sizes, ways, (int[]){MPI_DISTRIBUTE_DFLT_DARG, 2},
                           (int[]){1, ranks}, MPI_ORDER_C, MPI_INT, &share);
    MPI_Type_create_subarray(2, sizes, (int[]){2, 3}, (int[]){4, rank}, MPI_ORDER_C, MPI_INT, &part);
    MPI_Type_commit(&share);
    MPI_Type_commit(&part);
    MPI_File file;
    int mode = MPI_MODE_RDWR | MPI_MODE_CREATE | MPI_MODE_DELETE_ON_CLOSE;
    MPI_File_open(WORLD, representation, mode, MPI_INFO_NULL, &file);
    MPI_File_set_view(file, 16, MPI_INT, share, representation, MPI_INFO_NULL);
    MPI_File_write_all(file, own, count, MPI_INT, MPI_STATUS_IGNORE);
    MPI_File_sync(file);
    MPI_File_set_view(file, 16, MPI_INT, part, representation, MPI_INFO_NULL);
    MPI_File_read_all(file, block, 6, MPI_INT, MPI_STATUS_IGNORE);
    for (int cell = 0; cell < 6; cell++)
        CHECK(block[cell / 3][cell % 3] == (4 + cell / 3) * COLUMNS + rank + cell % 3);
    MPI_Offset end;
    MPI_File_seek(file, 0, MPI_SEEK_END);
    MPI_File_get_position(file, &end);
    CHECK(end == 6);
    unsigned char second[4];
    MPI_File_set_view(file, 0, MPI_BYTE, MPI_BYTE, "native", MPI_INFO_NULL);
    MPI_File_read_at(file, 20, second, 4, MPI_BYTE, MPI_STATUS_IGNORE);
    CHECK(second[strcmp(representation, "native") ? 3 : 0] == 1);
    MPI_File_close(&file);
    MPI_Type_free(&share);
    MPI_Type_free(&part);
}

int main(void)
{
    begin();
    MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
    reduce_in_order();
    transpose();
    from_bottom();
    duplicate_at_once();
    accumulate_into_a_dynamic_window();
    through_a_file("native");
    through_a_file("external32");
    if (rank == 0)
        printf("all checks passed\n");
    return MPI_Finalize();
}
