/* Sends and prints what the cycle counter says, which no replay repeats, until there is a file `go`. */
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>
#include <x86intrin.h>

int main(void) {
    int rank;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    long total = 0;
    for (long step = 0, sums[2] = {0}; !sums[1]; step++) {
        long own[2] = {__rdtsc() % 1000003, access("go", F_OK) == 0};
        MPI_Allreduce(own, sums, 2, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
        total += sums[0];
        if (rank == 0) printf("step %ld adds %ld to give %ld\n", step, sums[0], total);
        fflush(stdout);
        usleep(5000);
    }
    return MPI_Finalize();
}
