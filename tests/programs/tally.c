/* Appends numbered lines to a file for each rank, and waits halfway until the file argv[1] exists. */
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank;
    char name[64];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    snprintf(name, sizeof name, "results/%s-%d.txt", argc > 2 ? argv[2] : "tally", rank);
    FILE *file = fopen(name, "a");
    if (!file) return 3;
    for (int step = 0; step < 100; step++) {
        int sum;
        MPI_Allreduce(&step, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        fprintf(file, "%d\n", sum);
        fflush(file);
        if (step != 49) continue;
        if (rank == 0) puts("halfway");
        fflush(stdout);
        while (access(argv[1], F_OK) != 0) usleep(5000);
    }
    if (rank == 0) puts("done");
    return fclose(file) + MPI_Finalize();
}
