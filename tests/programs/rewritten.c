/* rewritten FILE RANK: that rank writes the file with stdio, and then all read it with MPI-IO. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == atoi(argv[2])) {
        FILE *own = fopen(argv[1], "w");
        fputs("new", own);
        fclose(own);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_File file;
    char text[4] = "";
    MPI_File_open(MPI_COMM_WORLD, argv[1], MPI_MODE_RDONLY, MPI_INFO_NULL, &file);
    MPI_File_read_at(file, 0, text, 3, MPI_CHAR, MPI_STATUS_IGNORE);
    MPI_File_close(&file);
    puts(text);
    MPI_Finalize();
}
