/* Collectives take other algorithms for large buffers. On communicators of each size up to the job's,
 * they must give the bits that they give a piece at a time. It prints a hash of every sum. */
#include <stdint.h>

#include "common.h"

enum { MOST = 8, LONG = 70001, PIECE = 500 };

static MPI_Comm comm;
static int me, size;
static double out[MOST * LONG], in[MOST * LONG], wanted[LONG];
static uint64_t hash;

static double value(int of, int index)
{
    uint32_t bits = (of * LONG + index) * 2654435761u;
    return (bits % 1000 - 499.7) * (1 << bits % 23);
}

static void reset(void)
{
    for (int i = 0; i < MOST * LONG; i++)
        out[i] = value(me, i), in[i] = -1;
}

/* Neither commutative nor associative, so any other order shows. */
static void lopsided(void *left, void *right, int *count, MPI_Datatype *type)
{
    CHECK(*type == MPI_DOUBLE);
    for (int i = 0; i < *count; i++)
        ((double *)right)[i] = ((double *)left)[i] / 3 + ((double *)right)[i];
}

static void reductions(MPI_Op op, int count)
{
    reset();
    for (int at = 0; at < count; at += PIECE)
        MPI_Allreduce(out + at, wanted + at, count - at < PIECE ? count - at : PIECE, MPI_DOUBLE, op, comm);
    MPI_Allreduce(out, in, count, MPI_DOUBLE, op, comm);
    CHECK(!memcmp(in, wanted, count * sizeof *in) && in[count] == -1 && out[0] == value(me, 0));
    MPI_Request request;
    MPI_Iallreduce(MPI_IN_PLACE, out, count, MPI_DOUBLE, op, comm, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(!memcmp(out, wanted, count * sizeof *in));
    for (size_t i = 0; i < count * sizeof *in; i++)
        hash = (hash ^ ((unsigned char *)in)[i]) * 0x100000001b3;
}

/* Odd ranks have the same elements with gaps between them. */
static void movements(void)
{
    MPI_Datatype spread, type;
    MPI_Type_create_resized(MPI_DOUBLE, 0, (1 + me % 2) * sizeof *in, &spread);
    MPI_Type_contiguous(me % 2 ? LONG : 1, spread, &type);
    MPI_Type_commit(&type);
    for (int root = 0; root < size; root++) {
        reset();
        MPI_Bcast(out, me % 2 ? 1 : LONG, type, root, comm);
        for (int i = 0, stride = 1 + me % 2; i < 2 * LONG; i++) {
            int is_gap = i % stride || i / stride >= LONG;
            CHECK(out[i] == (is_gap ? value(me, i) : value(root, i / stride * (1 + root % 2))));
        }
    }
    MPI_Type_free(&type);
    MPI_Type_free(&spread);

    reset();
    MPI_Allgather(out, LONG, MPI_DOUBLE, in, LONG, MPI_DOUBLE, comm);
    for (int i = 0; i < size * LONG; i++)
        CHECK(in[i] == value(i / LONG, i % LONG));
    MPI_Alltoall(out, LONG, MPI_DOUBLE, in, LONG, MPI_DOUBLE, comm);
    MPI_Alltoall(MPI_IN_PLACE, 0, MPI_DOUBLE, out, LONG, MPI_DOUBLE, comm);
    for (int i = 0; i < size * LONG; i++)
        CHECK(in[i] == value(i / LONG, me * LONG + i % LONG) && out[i] == in[i]);
}

int main(void)
{
    MPI_Op op;
    begin();
    CHECK(ranks <= MOST);
    MPI_Op_create(lopsided, 0, &op);
    for (size = 1; size <= ranks; size++) {
        MPI_Comm_split(WORLD, rank < size ? 0 : MPI_UNDEFINED, 0, &comm);
        if (comm == MPI_COMM_NULL)
            continue;
        me = rank;
        reductions(MPI_SUM, LONG);
        reductions(op, 2049);
        movements();
        MPI_Comm_free(&comm);
    }
    if (rank == 0)
        printf("%016lx\n", hash);
    return MPI_Finalize();
}
