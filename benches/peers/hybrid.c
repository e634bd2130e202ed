/* hybrid STEPS: OpenMP sums whose last bits depend on the threads' timing, so that no replay repeats them. */
#include <math.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    int rank, provided;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int step = 0; step < atoi(argv[1]); step++) {
        double part = 0, sum;
#pragma omp parallel for reduction(+ : part) schedule(dynamic, 100) num_threads(3)
        for (int k = 0; k < 1000000; k++) part += sin(k + step);
        MPI_Allreduce(&part, &sum, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
        if (rank == 0) printf("step %d %.3f\n", step, sum), fflush(stdout);
    }
    return MPI_Finalize();
}
