/* Writes through MPI-IO once there is "write", unless there is "other": a file that no replay is given as it was.
 * Then it does as its argument says: it writes `elsewhere`, or `nothing`. It ends once there is "go". */
#include "common.h"

int main(int argc, char **argv)
{
    MPI_File file;
    begin();
    CHECK(argc == 2);
    MPI_File_open(WORLD, "table", MPI_MODE_RDWR | MPI_MODE_CREATE, MPI_INFO_NULL, &file);
    puts("open");
    await("write");
    if (!signalled("other"))
        MPI_File_write_at(file, 4, "last", 4, MPI_CHAR, MPI_STATUS_IGNORE);
    else if (!strcmp(argv[1], "elsewhere"))
        MPI_File_write_at(file, 0, "head", 4, MPI_CHAR, MPI_STATUS_IGNORE);
    await("go");
    MPI_File_close(&file);
    return MPI_Finalize();
}
