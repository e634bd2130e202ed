/* Two ranks pass one message back and forth:  ping_pong BYTES SECONDS
 * Prints the microseconds that it takes one way. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/times.h>
#include <unistd.h>

enum { MORE, LAST };

/* Not one of the clocks that cmde logs, so that only messages are measured. */
static double now(void)
{
    return (double)times(NULL) / sysconf(_SC_CLK_TCK);
}

int main(int argc, char **argv)
{
    int rank, bytes = atoi(argv[1]), tag = MORE;
    char *buffer = calloc(bytes + 1, 1);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Barrier(MPI_COMM_WORLD);
    double began = now();
    long trips = 0;
    for (; tag == MORE; trips++) {
        MPI_Status status;
        if (rank == 0) {
            if (trips % 256 == 0 && now() - began >= atof(argv[2]))
                tag = LAST;
            buffer[0]++;
            MPI_Send(buffer, bytes, MPI_BYTE, 1, tag, MPI_COMM_WORLD);
            MPI_Recv(buffer, bytes, MPI_BYTE, 1, tag, MPI_COMM_WORLD, &status);
        } else {
            MPI_Recv(buffer, bytes, MPI_BYTE, 0, MPI_ANY_TAG, MPI_COMM_WORLD, &status);
            tag = status.MPI_TAG;
            MPI_Send(buffer, bytes, MPI_BYTE, 0, tag, MPI_COMM_WORLD);
        }
    }
    if (rank == 0)
        printf("%.3f\n", (now() - began) / trips / 2 * 1e6);
    MPI_Finalize();
    return 0;
}
