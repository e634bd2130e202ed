/* Checks every blocking collective, at every root, on communicators of each size up to the job's. */
#include <complex.h>

#include <stdint.h>

#include "common.h"

enum { MOST = 16, LONG_BLOCK = 100 };

static MPI_Comm comm;
static int me, size, counts[MOST], starts[MOST];
static int out[MOST * LONG_BLOCK], in[MOST * LONG_BLOCK];

static void reset(void)
{
    for (int i = 0; i < MOST * LONG_BLOCK; i++) {
        out[i] = 10000 * me + i;
        in[i] = -1;
    }
}

/* Rank r has r % 3 elements, and the blocks lie in reverse order with gaps. */
static void check_varying_blocks(void)
{
    for (int r = 0; r < size; r++)
        for (int i = 0; i < 4; i++)
            CHECK(in[starts[r] + i] == (i < counts[r] ? 10000 * r + i : -1));
}

static void check_even_blocks(void)
{
    for (int i = 0; i < 2 * size; i++)
        CHECK(in[i] == 10000 * (i / 2) + i % 2);
}

static void rooted(int root, int in_place)
{
    int is_in_place = in_place && me == root;
    reset();
    MPI_Bcast(out, 3, MPI_INT, root, comm);
    CHECK(out[2] == 10000 * root + 2 && out[3] == 10000 * me + 3);

    reset();
    memcpy(in + 2 * me, out, is_in_place * 2 * sizeof *in);
    MPI_Gather(is_in_place ? MPI_IN_PLACE : out, 2, MPI_INT, in, 2, MPI_INT, root, comm);
    if (me == root)
        check_even_blocks();

    reset();
    memcpy(in + starts[me], out, is_in_place * counts[me] * sizeof *in);
    MPI_Gatherv(is_in_place ? MPI_IN_PLACE : out, counts[me], MPI_INT, in, counts, starts, MPI_INT, root, comm);
    if (me == root)
        check_varying_blocks();

    reset();
    MPI_Scatter(out, 2, MPI_INT, is_in_place ? MPI_IN_PLACE : in, 2, MPI_INT, root, comm);
    CHECK(in[1] == (is_in_place ? -1 : 10000 * root + 2 * me + 1) && in[2] == -1);

    reset();
    MPI_Scatterv(out, counts, starts, MPI_INT, is_in_place ? MPI_IN_PLACE : in, counts[me], MPI_INT, root, comm);
    for (int i = 0; i < 3; i++)
        CHECK(in[i] == (i < counts[me] && !is_in_place ? 10000 * root + starts[me] + i : -1));

    reset();
    in[0] = out[0];
    MPI_Reduce(is_in_place ? MPI_IN_PLACE : out, in, 1, MPI_INT, MPI_SUM, root, comm);
    CHECK(me != root || in[0] == 10000 * size * (size - 1) / 2);
}

/* Where the contribution comes from. In place, it is copied to where the result will be. */
static void *source(int in_place, int to, int count)
{
    reset();
    memcpy(in + to, out, in_place * count * sizeof *in);
    return in_place ? MPI_IN_PLACE : out;
}

static void rootless(int in_place)
{
    MPI_Allgather(source(in_place, 2 * me, 2), 2, MPI_INT, in, 2, MPI_INT, comm);
    check_even_blocks();
    MPI_Allgatherv(source(in_place, starts[me], counts[me]), counts[me], MPI_INT, in, counts, starts, MPI_INT, comm);
    check_varying_blocks();

    for (int block = 1; block <= LONG_BLOCK; block *= LONG_BLOCK) {
        MPI_Alltoall(source(in_place, 0, size * block), block, MPI_INT, in, block, MPI_INT, comm);
        for (int i = 0; i < size * block; i++)
            CHECK(in[i] == 10000 * (i / block) + me * block + i % block);
    }
    int pair_counts[MOST], bytes[MOST];
    MPI_Datatype types[MOST];
    for (int r = 0; r < size; r++) {
        pair_counts[r] = (r + me) % 3;
        bytes[r] = starts[r] * sizeof *in;
        types[r] = MPI_INT;
    }
    for (int typed = 0; typed < 2; typed++) {
        void *from = source(in_place, 0, 4 * size);
        if (typed)
            MPI_Alltoallw(from, pair_counts, bytes, types, in, pair_counts, bytes, types, comm);
        else
            MPI_Alltoallv(from, pair_counts, starts, MPI_INT, in, pair_counts, starts, MPI_INT, comm);
        for (int r = 0; r < size; r++)
            for (int i = 0; i < pair_counts[r]; i++)
                CHECK(in[starts[r] + i] == 10000 * r + starts[me] + i);
    }

    int all = 10000 * size * (size - 1) / 2, first = 0, total = 0;
    for (int r = 0; r < size; total += counts[r++])
        first += r < me ? counts[r] : 0;
    MPI_Allreduce(source(in_place, 0, 2), in, 2, MPI_INT, MPI_SUM, comm);
    CHECK(in[0] == all && in[1] == all + size);
    MPI_Scan(source(in_place, 0, 1), in, 1, MPI_INT, MPI_SUM, comm);
    CHECK(in[0] == 10000 * me * (me + 1) / 2);
    MPI_Exscan(source(in_place, 0, 1), in, 1, MPI_INT, MPI_SUM, comm);
    CHECK(me == 0 || in[0] == 10000 * me * (me - 1) / 2);
    MPI_Reduce_scatter_block(source(in_place, 0, 2 * size), in, 2, MPI_INT, MPI_SUM, comm);
    CHECK(in[1] == all + size * (2 * me + 1));
    MPI_Reduce_scatter(source(in_place, 0, total), in, counts, MPI_INT, MPI_SUM, comm);
    CHECK(counts[me] == 0 || in[0] == all + size * first);
}

#define COMBINES(type, datatype, op, of_rank, step)                    \
    do {                                                               \
        int r = me;                                                    \
        type got = of_rank, a, b;                                      \
        MPI_Allreduce(MPI_IN_PLACE, &got, 1, datatype, op, comm);      \
        for (r = 0, a = of_rank, r = 1; r < size; r++, a = step)       \
            b = of_rank;                                               \
        CHECK(got == a);                                               \
    } while (0)

#define ARITHMETIC(type, datatype)                                     \
    COMBINES(type, datatype, MPI_SUM, r - 2, a + b);                   \
    COMBINES(type, datatype, MPI_PROD, 1 + r % 2, a * b);              \
    COMBINES(type, datatype, MPI_MAX, (r * 5) % 7, a > b ? a : b);     \
    COMBINES(type, datatype, MPI_MIN, 9 - (r * 5) % 7, a < b ? a : b)

#define INTEGER(type, datatype)                                        \
    ARITHMETIC(type, datatype);                                        \
    COMBINES(type, datatype, MPI_BAND, ~(1 << r % 7), a & b);          \
    COMBINES(type, datatype, MPI_BOR, 1 << r % 7, a | b);              \
    COMBINES(type, datatype, MPI_BXOR, r * 3, a ^ b);                  \
    COMBINES(type, datatype, MPI_LAND, r != 3, a && b);                \
    COMBINES(type, datatype, MPI_LOR, r == 2, a || b);                 \
    COMBINES(type, datatype, MPI_LXOR, r % 2, !a != !b)

#define LOCATES(type, datatype)                                        \
    do {                                                               \
        struct { type value; int index; } got[2] = {{me % 3, me}, {me % 3, me}}; \
        MPI_Allreduce(MPI_IN_PLACE, got, 2, datatype, MPI_MAXLOC, comm); \
        int top = size < 3 ? size - 1 : 2;                             \
        CHECK(got[1].value == top && got[1].index == top);             \
        got[0].value = -(me % 3), got[0].index = me;                   \
        MPI_Allreduce(MPI_IN_PLACE, got, 1, datatype, MPI_MINLOC, comm); \
        CHECK(got[0].value == -top && got[0].index == top);            \
    } while (0)

static void types_and_operations(void)
{
    INTEGER(signed char, MPI_SIGNED_CHAR);
    INTEGER(unsigned char, MPI_UNSIGNED_CHAR);
    INTEGER(short, MPI_SHORT);
    INTEGER(uint16_t, MPI_UINT16_T);
    INTEGER(int, MPI_INT);
    INTEGER(unsigned, MPI_UNSIGNED);
    INTEGER(long long, MPI_LONG_LONG);
    INTEGER(unsigned long, MPI_UNSIGNED_LONG);
    ARITHMETIC(float, MPI_FLOAT);
    ARITHMETIC(double, MPI_DOUBLE);
    ARITHMETIC(long double, MPI_LONG_DOUBLE);
    COMBINES(long double, MPI_LONG_DOUBLE, MPI_SUM, r ? 0x1p-60L : 1, a + b);
    COMBINES(float complex, MPI_C_FLOAT_COMPLEX, MPI_PROD, 1 + r % 3 * I, a * b);
    COMBINES(double complex, MPI_C_DOUBLE_COMPLEX, MPI_SUM, 1 + r * I, a + b);
    COMBINES(long double complex, MPI_C_LONG_DOUBLE_COMPLEX, MPI_PROD, 1 + r * I, a * b);
    COMBINES(_Bool, MPI_C_BOOL, MPI_LXOR, r % 2, a != b);
    COMBINES(unsigned char, MPI_BYTE, MPI_BXOR, r * 3, a ^ b);
    LOCATES(short, MPI_SHORT_INT);
    LOCATES(int, MPI_2INT);
    LOCATES(long, MPI_LONG_INT);
    LOCATES(float, MPI_FLOAT_INT);
    LOCATES(double, MPI_DOUBLE_INT);
    LOCATES(long double, MPI_LONG_DOUBLE_INT);

    /* Every rank gets the same bits of a sum whose order matters. */
    double sum = 1.0 / (3 + me), sums[MOST];
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_DOUBLE, MPI_SUM, comm);
    MPI_Allgather(&sum, 1, MPI_DOUBLE, sums, 1, MPI_DOUBLE, comm);
    CHECK(sums[0] == sum && sums[size - 1] == sum);
}

static int deletions;

static int count_deletion(MPI_Comm from, int key, void *value, void *state)
{
    (void)from, (void)key, (void)state;
    deletions += value == &deletions;
    return MPI_SUCCESS;
}

static void a_duplicate_is_apart(void)
{
    MPI_Comm twin;
    MPI_Request sends[2];
    int key, found, result, got, *value, one = 1, two = 2;
    deletions = 0;
    MPI_Comm_create_keyval(MPI_COMM_DUP_FN, count_deletion, &key, NULL);
    MPI_Comm_set_attr(comm, key, &deletions);
    MPI_Comm_dup(comm, &twin);
    MPI_Comm_get_attr(twin, key, &value, &found);
    MPI_Comm_compare(comm, twin, &result);
    CHECK(found && value == &deletions && result == MPI_CONGRUENT);

    MPI_Status status;
    MPI_Isend(&one, 1, MPI_INT, (me + 1) % size, 0, comm, &sends[0]);
    MPI_Isend(&two, 1, MPI_INT, (me + 1) % size, 0, twin, &sends[1]);
    MPI_Recv(&got, 1, MPI_INT, MPI_ANY_SOURCE, 0, twin, &status);
    CHECK(got == 2 && status.MPI_SOURCE == (me + size - 1) % size);
    MPI_Recv(&got, 1, MPI_INT, MPI_ANY_SOURCE, 0, comm, &status);
    MPI_Waitall(2, sends, MPI_STATUSES_IGNORE);
    MPI_Comm_free(&twin);
    MPI_Comm_delete_attr(comm, key);
    MPI_Comm_free_keyval(&key);
    CHECK(twin == MPI_COMM_NULL && deletions == 2);
}

int main(void)
{
    begin();
    CHECK(ranks <= MOST);
    for (int wanted = 1; wanted <= ranks; wanted++) {
        MPI_Comm_split(WORLD, rank < wanted ? 0 : MPI_UNDEFINED, -rank, &comm);
        if (comm == MPI_COMM_NULL)
            continue;
        MPI_Comm_rank(comm, &me);
        MPI_Comm_size(comm, &size);
        CHECK(size == wanted && me == wanted - 1 - rank);
        for (int r = 0; r < size; r++) {
            counts[r] = r % 3;
            starts[r] = 4 * (size - 1 - r);
        }
        for (int in_place = 0; in_place < 2; in_place++) {
            for (int root = 0; root < size; root++)
                rooted(root, in_place);
            rootless(in_place);
        }
        types_and_operations();
        a_duplicate_is_apart();
        MPI_Comm_free(&comm);
    }
    if (rank == 0)
        puts("all checks passed");
    return MPI_Finalize();
}
