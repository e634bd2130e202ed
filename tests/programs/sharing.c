/* Ranks count their steps in a shared window, and check one another's counts. Rank 0 prints its steps
 * until the file "go" is there, and tells its standard error how many ranks share its window.
 *   world    the window is on MPI_COMM_WORLD
 *   machine  it is on the ranks of each machine
 *   pair     it is on ranks 0 and 1
 *   late     as world, when the file "begin" is there
 *   unfreed  rank 0 exits, and the others read its memory when the file "end" is there */
#include "common.h"

enum { TABLE = 4 << 20 };

static unsigned long noise(unsigned long place)
{
    place = (place + 1) * 0x9e3779b97f4a7c15;
    return (place ^ place >> 29) * 0xbf58476d1ce4e5b9;
}

static void settle(MPI_Win window, MPI_Comm sharers)
{
    MPI_Win_sync(window);
    MPI_Barrier(sharers);
    MPI_Win_sync(window);
}

int main(int argc, char **argv)
{
    begin();
    MPI_Comm sharers = WORLD;
    if (argc > 1 && !strcmp(argv[1], "machine"))
        MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &sharers);
    else if (argc > 1 && !strcmp(argv[1], "pair"))
        MPI_Comm_split(WORLD, rank < 2 ? 0 : rank, 0, &sharers);
    else if (argc > 1 && !strcmp(argv[1], "late"))
        await("begin");
    int place, size, unit;
    MPI_Comm_rank(sharers, &place);
    MPI_Comm_size(sharers, &size);
    if (rank == 0)
        fprintf(stderr, "%d share\n", size);

    /* A freed window's memory is used again, and must be as good as new. */
    MPI_Win counts, table;
    MPI_Aint bytes;
    long *own, *first;
    unsigned long *cells;
    for (int round = 0; round < 2; round++) {
        if (round)
            MPI_Win_free(&counts);
        MPI_Win_allocate_shared(sizeof *own, sizeof *own, MPI_INFO_NULL, sharers, &own, &counts);
        *own = 0;
    }
    MPI_Win_shared_query(counts, 0, &bytes, &unit, &first);
    CHECK(bytes == sizeof *own && unit == sizeof *own && own == first + place);
    MPI_Win_allocate_shared(rank == 0 ? TABLE * sizeof *cells : 0, 1, MPI_INFO_NULL, sharers, &cells, &table);
    MPI_Win_shared_query(table, MPI_PROC_NULL, &bytes, &unit, &cells);
    long filled = bytes / sizeof *cells;
    for (long i = place; i < filled; i += size)
        cells[i] = noise(i);

    MPI_Win_lock_all(MPI_MODE_NOCHECK, counts);
    for (long step = 0; agree_to_go_on("go"); step++) {
        /* Not repeatable: a step that is taken twice, or by one rank alone, shows. */
        first[(place + step) % size] += 1;
        settle(counts, sharers);
        long fetched;
        MPI_Get(&fetched, 1, MPI_LONG, (place + 1) % size, 0, 1, MPI_LONG, counts);
        MPI_Win_flush_all(counts);
        CHECK(fetched == step + 1);
        for (int other = 0; other < size; other++)
            CHECK(first[other] == step + 1);
        settle(counts, sharers);
        if (rank == 0)
            printf("step %ld\n", step);
        usleep(5000);
    }
    MPI_Win_unlock_all(counts);
    MPI_Barrier(sharers);
    int is_unfreed = argc > 1 && !strcmp(argv[1], "unfreed");
    if (is_unfreed && MPI_Finalize() == MPI_SUCCESS && rank > 0)
        await("end");
    for (long i = 0; i < filled; i++)
        CHECK(cells[i] == noise(i));
    if (is_unfreed)
        return 0;
    MPI_Win_free(&table);
    MPI_Win_free(&counts);
    return MPI_Finalize();
}
