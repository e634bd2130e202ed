/* What programs do because MPICH lets them, and waits that must not deadlock. For five ranks. */
#include "common.h"

static void loose_arguments(void)
{
    int all[5] = {0, 1, 2, 3, 4}, roomy[8] = {0}, spaced[10] = {0};
    MPI_Scatter(all, 1, MPI_INT, roomy, 8, MPI_INT, 0, WORLD);
    MPI_Gather(roomy, 1, MPI_INT, spaced, 2, MPI_INT, 0, WORLD);
    CHECK(roomy[0] == rank && (rank != 0 || spaced[8] == 4));
    MPI_Sendrecv(NULL, 0, MPI_DATATYPE_NULL, rank, 0, NULL, 0, MPI_DATATYPE_NULL, rank, 0, WORLD,
                 MPI_STATUS_IGNORE);
    double truth = rank * 0.5;
    MPI_Allreduce(MPI_IN_PLACE, &truth, 1, MPI_DOUBLE, MPI_LOR, WORLD);
    CHECK(truth == 1);

    MPI_Comm alike, chain;
    MPI_Comm_split(WORLD, -1, 0, &alike);
    int before = rank ? rank - 1 : MPI_PROC_NULL, after = rank < 4 ? rank + 1 : MPI_PROC_NULL, heard = -1;
    MPI_Dist_graph_create_adjacent(alike, 1, &before, MPI_UNWEIGHTED, 1, &after, MPI_UNWEIGHTED,
                                   MPI_INFO_NULL, 0, &chain);
    MPI_Neighbor_allgather(&rank, 1, MPI_INT, &heard, 1, MPI_INT, chain);
    CHECK(heard == rank - 1);

    MPI_Datatype empty;
    MPI_Type_create_subarray(1, (int[]){0}, (int[]){0}, (int[]){0}, MPI_ORDER_C, MPI_INT, &empty);
    MPI_Type_size(empty, &heard);
    CHECK(heard == 0);
}

static void windows(void)
{
    unsigned char bytes[2] = {0};
    MPI_Win window;
    MPI_Aint address = (MPI_Aint)bytes;
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
    MPI_Win_attach(window, &bytes[0], 1);
    MPI_Win_attach(window, &bytes[1], 1);
    MPI_Bcast(&address, 1, MPI_AINT, 1, WORLD);
    for (int round = 0; round < 50; round++) {
        if (rank % 2) {
            MPI_Win_lock_all(0, window);
            MPI_Accumulate((char[]){1, 2}, 2, MPI_BYTE, 1, address, 2, MPI_BYTE, MPI_SUM, window);
            MPI_Win_unlock_all(window);
            continue;
        }
        for (int step = 0; step < 4; step++)
            step < 2 ? MPI_Win_lock(MPI_LOCK_EXCLUSIVE, step, 0, window) : MPI_Win_unlock(step - 2, window);
    }
    MPI_Win_free(&window);
    CHECK(rank != 1 || (bytes[0] == 100 && bytes[1] == 200));
}

static void files(void)
{
    MPI_File file;
    MPI_Request request;
    MPI_Offset size = 0;
    int theirs = -1;
    MPI_File_open(WORLD, "file", MPI_MODE_RDWR | MPI_MODE_CREATE, MPI_INFO_NULL, &file);
    if (rank == 1)
        MPI_File_write_shared(file, &rank, 1, MPI_INT, MPI_STATUS_IGNORE);
    while (rank == 0 && size == 0)
        MPI_File_get_size(file, &size);
    MPI_File_write_at_all(file, rank * sizeof rank, &rank, 1, MPI_INT, MPI_STATUS_IGNORE);
    MPI_File_iread_at(file, (4 - rank) * sizeof rank, &theirs, 1, MPI_INT, &request);
    MPI_Cancel(&request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(theirs == 4 - rank);
    MPI_File_close(&file);
}

int main(void)
{
    begin();
    loose_arguments();
    windows();
    files();
    if (rank == 0)
        printf("all checks passed\n");
    return MPI_Finalize();
}
