/* Pi, from random points in the unit square. The count is the same for any number of ranks.
 *
 *     cmde cc -O3 pi.c -o pi && cmde run -n 4 ./pi [CHUNKS]
 *
 * The numbers are those of numpy.random.default_rng([SEED, chunk]), so pi.py prints the same.
 */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define SEED 20261005u
#define CHUNK_POINTS 500000

typedef unsigned __int128 wide;

/* PCG64: a 128-bit congruential generator whose two halves are folded and rotated. */
struct generator {
    wide state, increment;
};

static double uniform(struct generator *random)
{
    const wide multiplier = (wide)0x2360ed051fc65da4 << 64 | 0x4385df649fccf645;
    random->state = random->state * multiplier + random->increment;
    uint64_t folded = (uint64_t)(random->state >> 64) ^ (uint64_t)random->state;
    unsigned turn = random->state >> 122;
    return ((folded >> turn | folded << (-turn & 63)) >> 11) * 0x1p-53;
}

static uint32_t stir(uint32_t word, uint32_t *key, uint32_t step)
{
    word ^= *key;
    *key *= step;
    word *= *key;
    return word ^ word >> 16;
}

/* NumPy's seed sequence: the words are stirred into a pool of four, and eight are drawn from it. */
static struct generator seeded(uint32_t chunk)
{
    uint32_t pool[4] = {SEED, chunk, 0, 0}, key = 0x43b0d7e5;
    for (int i = 0; i < 4; i++)
        pool[i] = stir(pool[i], &key, 0x931e8875);
    for (int from = 0; from < 4; from++)
        for (int to = 0; to < 4; to++)
            if (to != from) {
                uint32_t mixed = 0xca01f9dd * pool[to] - 0x4973f715 * stir(pool[from], &key, 0x931e8875);
                pool[to] = mixed ^ mixed >> 16;
            }
    uint64_t drawn[4] = {0};
    key = 0x8b51f9dd;
    for (int i = 0; i < 8; i++)
        drawn[i / 2] |= (uint64_t)stir(pool[i % 4], &key, 0x58f38ded) << i % 2 * 32;

    struct generator random = {0, ((wide)drawn[2] << 64 | drawn[3]) << 1 | 1};
    uniform(&random);
    random.state += (wide)drawn[0] << 64 | drawn[1];
    uniform(&random);
    return random;
}

static long hits_in(int chunk)
{
    static double x[CHUNK_POINTS];
    struct generator random = seeded(chunk);
    long hits = 0;
    for (int i = 0; i < CHUNK_POINTS; i++)
        x[i] = uniform(&random);
    for (int i = 0; i < CHUNK_POINTS; i++) {
        double y = uniform(&random);
        hits += x[i] * x[i] + y * y < 1.0;
    }
    return hits;
}

int main(int argc, char **argv)
{
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    int chunks = argc > 1 ? atoi(argv[1]) : 16;

    long own = 0, hits, points = (long)chunks * CHUNK_POINTS;
    for (int chunk = rank; chunk < chunks; chunk += ranks)
        own += hits_in(chunk);
    MPI_Reduce(&own, &hits, 1, MPI_LONG, MPI_SUM, 0, MPI_COMM_WORLD);
    if (rank == 0)
        printf("%ld hits of %ld: pi is about %.6f\n", hits, points, 4.0 * hits / points);
    MPI_Finalize();
    return 0;
}
