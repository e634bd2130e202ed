/* Diffusion on a periodic cube by 3-D FFTs. Each rank has a slab, and each transform turns the cube
 * with an all-to-all.
 *
 *     fft POINTS STEPS
 *
 * POINTS is a power of two, and a multiple of the ranks. */
#include <complex.h>
#include <math.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef double complex Value;

static int rank, ranks, n, planes;
static Value *roots;

static Value product(Value a, Value b)
{
    return CMPLX(creal(a) * creal(b) - cimag(a) * cimag(b), creal(a) * cimag(b) + cimag(a) * creal(b));
}

/* Transforms the columns of a plane, all at once so that the inner loop runs along a row. */
static void transform_columns(Value *plane, int is_inverse)
{
    Value spare[n];
    for (int row = 1, mirror = 0; row < n; row++) {
        for (int bit = n / 2; !((mirror ^= bit) & bit); bit /= 2)
            ;
        if (row < mirror) {
            memcpy(spare, plane + row * n, sizeof spare);
            memcpy(plane + row * n, plane + mirror * n, sizeof spare);
            memcpy(plane + mirror * n, spare, sizeof spare);
        }
    }
    for (int half = 1; half < n; half *= 2)
        for (int pair = 0; pair < n / 2; pair++) {
            Value root = roots[pair % half * (n / 2 / half)];
            Value *restrict low = plane + (pair / half * 2 * half + pair % half) * n;
            Value *restrict high = low + half * n;
            root = is_inverse ? conj(root) : root;
            for (int i = 0; i < n; i++) {
                Value turned = product(root, high[i]);
                high[i] = low[i] - turned;
                low[i] += turned;
            }
        }
}

static void transform_planes(Value *slab, int is_inverse)
{
    for (Value *plane = slab; plane < slab + planes * n * n; plane += n * n) {
        transform_columns(plane, is_inverse);
        for (int row = 0; row < n; row++)
            for (int i = 0; i < row; i++) {
                Value other = plane[i * n + row];
                plane[i * n + row] = plane[row * n + i];
                plane[row * n + i] = other;
            }
        transform_columns(plane, is_inverse);
    }
}

/* Swaps the cube's first two axes. */
static void turn(Value *slab, Value *out, Value *in)
{
    for (int row = 0; row < n; row++)
        for (int plane = 0; plane < planes; plane++)
            memcpy(out + (row * planes + plane) * n, slab + (plane * n + row) * n, n * sizeof *slab);
    int count = 2 * planes * planes * n;
    MPI_Alltoall(out, count, MPI_DOUBLE, in, count, MPI_DOUBLE, MPI_COMM_WORLD);
    for (int from = 0; from < ranks; from++)
        for (int plane = 0; plane < planes; plane++)
            memcpy(slab + (plane * n + from * planes) * n, in + (from * planes + plane) * planes * n,
                   planes * n * sizeof *slab);
}

static double wave_squared(int index)
{
    return index < n / 2 ? index * index : (n - index) * (n - index);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    n = atoi(argv[1]), planes = n / ranks;
    int points = planes * n * n;
    Value *slab = malloc(3 * points * sizeof *slab), *out = slab + points, *in = out + points;
    double *decay = malloc(n * sizeof *decay);
    roots = malloc(n * sizeof *roots);
    for (int i = 0; i < n; i++) {
        roots[i] = cexp(-2 * M_PI * I * i / n);
        decay[i] = exp(-1e-4 * wave_squared(i)) / n;
    }
    for (int i = 0; i < points; i++)
        slab[i] = (unsigned)(rank * points + i) * 2654435761u / 4294967296.0;

    for (int step = atoi(argv[2]); step > 0; step--) {
        transform_planes(slab, 0);
        turn(slab, out, in);
        for (int plane = 0; plane < planes; plane++) {
            Value *values = slab + plane * n * n;
            transform_columns(values, 0);
            for (int i = 0; i < n * n; i++)
                values[i] *= decay[rank * planes + plane] * decay[i / n] * decay[i % n];
            transform_columns(values, 1);
        }
        turn(slab, out, in);
        transform_planes(slab, 1);
    }
    double own = 0, all;
    for (int i = 0; i < points; i++)
        own += creal(slab[i]) * creal(slab[i]);
    MPI_Reduce(&own, &all, 1, MPI_DOUBLE, MPI_SUM, 0, MPI_COMM_WORLD);
    if (rank == 0)
        printf("mean square %.12f\n", all / points / ranks);
    return MPI_Finalize();
}
