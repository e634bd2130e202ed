/* The potential in a square chamber whose top wall is at 1000 V, by Jacobi sweeps on strips of rows.
 *
 *     cmde cc -O3 laplace.c -o laplace && cmde run -n 4 ./laplace [POINTS [SWEEPS]]
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static void sweep(const double *restrict field, double *restrict next, int rows, int width)
{
    for (int row = 1; row <= rows; row++) {
        const double *here = field + (size_t)row * width;
        double *out = next + (size_t)row * width;
        for (int i = 1; i < width - 1; i++)
            out[i] = 0.25 * (here[i - width] + here[i + width] + here[i - 1] + here[i + 1]);
    }
}

int main(int argc, char **argv)
{
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    int n = argc > 1 ? atoi(argv[1]) : 51;
    int sweeps = argc > 2 ? atoi(argv[2]) : 6000;
    if (n < ranks || sweeps < 1) {
        if (rank == 0)
            fprintf(stderr, "laplace: give at least one row for each rank, and one sweep\n");
        MPI_Finalize();
        return 2;
    }

    int first = (int)((long)n * rank / ranks);
    int rows = (int)((long)n * (rank + 1) / ranks) - first;
    int width = n + 2;
    int above = rank > 0 ? rank - 1 : MPI_PROC_NULL;
    int below = rank < ranks - 1 ? rank + 1 : MPI_PROC_NULL;
    double *field = calloc((size_t)(rows + 2) * width, sizeof *field);
    double *next = calloc((size_t)(rows + 2) * width, sizeof *next);
    if (!field || !next)
        MPI_Abort(MPI_COMM_WORLD, 1);
    for (int i = 0; rank == 0 && i < width; i++)
        field[i] = next[i] = 1000.0;

    int report_every = (sweeps + 9) / 10;
    for (int done = 1; done <= sweeps; done++) {
        double *last_row = field + (size_t)rows * width;
        MPI_Sendrecv(field + width, width, MPI_DOUBLE, above, 0, last_row + width, width,
                     MPI_DOUBLE, below, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Sendrecv(last_row, width, MPI_DOUBLE, below, 1, field, width, MPI_DOUBLE, above, 1,
                     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        sweep(field, next, rows, width);
        double *swept = next;
        next = field;
        field = swept;

        if (done % report_every == 0 || done == sweeps) {
            /* One rank has the centre, and the others add zero. */
            int row = n / 2 - first + 1;
            double own = row >= 1 && row <= rows ? field[(size_t)row * width + n / 2 + 1] : 0.0;
            double centre;
            MPI_Reduce(&own, &centre, 1, MPI_DOUBLE, MPI_SUM, 0, MPI_COMM_WORLD);
            if (rank == 0) {
                printf("sweep %d: %.10f V at the centre\n", done, centre);
                fflush(stdout);
            }
        }
    }
    free(field);
    free(next);
    MPI_Finalize();
    return 0;
}
