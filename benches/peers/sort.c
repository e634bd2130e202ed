/* Sorts random keys again and again: each goes to the rank that has its bucket, which counts them.
 *
 *     sort KEYS_PER_RANK ROUNDS
 */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { KEY_BITS = 18 };

int main(int argc, char **argv)
{
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    int count = atoi(argv[1]), given[ranks], from[ranks], taken[ranks], to[ranks], next[ranks];
    /* Keys are uniform, so no rank gets twice its share. */
    int *keys = malloc(4L * count * sizeof *keys), *out = keys + count, *in = out + count;
    int *tally = malloc(sizeof *tally << KEY_BITS);
    uint64_t random = rank + 1, own = 0, all;

    for (int round = atoi(argv[2]); round > 0; round--) {
        memset(given, 0, sizeof given);
        for (int i = 0; i < count; i++) {
            random = random * 6364136223846793005u + 1442695040888963407u;
            keys[i] = random >> (64 - KEY_BITS);
            given[keys[i] * ranks >> KEY_BITS]++;
        }
        MPI_Alltoall(given, 1, MPI_INT, taken, 1, MPI_INT, MPI_COMM_WORLD);
        for (int r = 0; r < ranks; r++) {
            next[r] = from[r] = r ? from[r - 1] + given[r - 1] : 0;
            to[r] = r ? to[r - 1] + taken[r - 1] : 0;
        }
        for (int i = 0; i < count; i++)
            out[next[keys[i] * ranks >> KEY_BITS]++] = keys[i];
        MPI_Alltoallv(out, given, from, MPI_INT, in, taken, to, MPI_INT, MPI_COMM_WORLD);

        memset(tally, 0, sizeof *tally << KEY_BITS);
        for (int i = 0; i < to[ranks - 1] + taken[ranks - 1]; i++)
            tally[in[i]]++;
        for (uint64_t key = 0, place = 0; key < 1 << KEY_BITS; key++)
            own += key * (place += tally[key]);
    }
    MPI_Reduce(&own, &all, 1, MPI_UINT64_T, MPI_SUM, 0, MPI_COMM_WORLD);
    if (rank == 0)
        printf("sum of keys times places: %lu\n", all);
    return MPI_Finalize();
}
