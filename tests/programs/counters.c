/* Until there is "go", counts rounds in every cell of a file, by one small MPI-IO access after another.
 * It aborts if it finds another count than its own. */
#include "common.h"

enum { CELLS = 512, CELL_BYTES = 1024 };

int main(void)
{
    MPI_File file;
    begin();
    MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
    MPI_File_open(WORLD, "cells", MPI_MODE_RDWR | MPI_MODE_CREATE, MPI_INFO_NULL, &file);
    MPI_File_set_size(file, CELLS * CELL_BYTES);
    for (long round = 0, count; agree_to_go_on("go"); round++) {
        for (int cell = rank; cell < CELLS; cell += ranks) {
            MPI_File_read_at(file, cell * CELL_BYTES, &count, 1, MPI_LONG, MPI_STATUS_IGNORE);
            CHECK(count++ == round);
            MPI_File_write_at(file, cell * CELL_BYTES, &count, 1, MPI_LONG, MPI_STATUS_IGNORE);
        }
    }
    MPI_File_close(&file);
    return MPI_Finalize();
}
