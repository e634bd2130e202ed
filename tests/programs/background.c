/* Races through nonblocking collectives, one-sided calls and MPI-IO until the file "go" exists, and
 * then checks that every effect took place exactly once. */
#include "common.h"

enum { TICKETS, GUARDED, FENCED, POSTED, CELLS };

static long *cells;
static MPI_Win window;
static MPI_File ledger, journal;
static long ticket_sum;

/* Three collectives under way at once, with a message of the program's own among their rounds. */
static void overlap(long round)
{
    long own = round + rank, sum, before = 0, news = rank == round % ranks ? round : -1, passed;
    MPI_Request requests[3];
    MPI_Iallreduce(&own, &sum, 1, MPI_LONG, MPI_SUM, WORLD, &requests[0]);
    MPI_Ibcast(&news, 1, MPI_LONG, round % ranks, WORLD, &requests[1]);
    MPI_Iexscan(&own, &before, 1, MPI_LONG, MPI_MAX, WORLD, &requests[2]);
    MPI_Sendrecv(&own, 1, MPI_LONG, (rank + 1) % ranks, 0, &passed, 1, MPI_LONG,
                 (rank + ranks - 1) % ranks, 0, WORLD, MPI_STATUS_IGNORE);
    int which, done = 0;
    MPI_Waitany(3, requests, &which, MPI_STATUS_IGNORE);
    while (!done)
        MPI_Testall(3, requests, &done, MPI_STATUSES_IGNORE);
    CHECK(sum == round * ranks + ranks * (ranks - 1) / 2 && news == round);
    CHECK(rank == 0 || before == own - 1);
}

static void passive(long round)
{
    long one = 1, ticket, value;
    MPI_Win_lock_all(0, window);
    MPI_Fetch_and_op(&one, &ticket, MPI_LONG, 0, TICKETS, MPI_SUM, window);
    MPI_Win_unlock_all(window);
    ticket_sum += ticket;

    int target = round % ranks;
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, target, 0, window);
    MPI_Get(&value, 1, MPI_LONG, target, GUARDED, 1, MPI_LONG, window);
    MPI_Win_flush(target, window);
    value++;
    MPI_Put(&value, 1, MPI_LONG, target, GUARDED, 1, MPI_LONG, window);
    MPI_Win_unlock(target, window);
    MPI_Barrier(WORLD);
}

static void active(long round, MPI_Group everyone)
{
    long one = 1;
    MPI_Win_fence(0, window);
    MPI_Accumulate(&one, 1, MPI_LONG, (rank + 1) % ranks, FENCED, 1, MPI_LONG, MPI_SUM, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    MPI_Win_post(everyone, 0, window);
    MPI_Win_start(everyone, 0, window);
    for (int target = 0; target < ranks; target++)
        MPI_Accumulate(&one, 1, MPI_LONG, target, POSTED, 1, MPI_LONG, MPI_SUM, window);
    MPI_Win_complete(window);
    MPI_Win_wait(window);
    CHECK(cells[FENCED] == round + 1 && cells[POSTED] == (round + 1) * ranks);
}

/* The ranks take turns to add to one number in a file. A read or a write that a replay repeated
 * would get it wrong. */
static void files(long round)
{
    long total = 0, record = round * ranks + rank;
    for (int turn = 0; turn < ranks; turn++) {
        if (turn == rank) {
            MPI_File_read_at(ledger, 0, &total, 1, MPI_LONG, MPI_STATUS_IGNORE);
            CHECK(total++ == record);
            MPI_File_write_at(ledger, 0, &total, 1, MPI_LONG, MPI_STATUS_IGNORE);
        }
        MPI_Barrier(WORLD);
    }
    MPI_File_write_shared(journal, &record, 1, MPI_LONG, MPI_STATUS_IGNORE);
}

static void check_totals(long rounds)
{
    long all = rounds * ranks, sums[2] = {ticket_sum, cells[GUARDED]};
    MPI_Allreduce(MPI_IN_PLACE, sums, 2, MPI_LONG, MPI_SUM, WORLD);
    CHECK(sums[0] == all * (all - 1) / 2 && sums[1] == all);

    MPI_Offset size;
    MPI_File_get_size(journal, &size);
    CHECK(size == all * (long)sizeof(long));
    long *records = malloc(size);
    char *seen = calloc(all, 1);
    MPI_File_read_at(journal, 0, records, all, MPI_LONG, MPI_STATUS_IGNORE);
    for (long place = 0; place < all; place++)
        CHECK(records[place] >= 0 && records[place] < all && !seen[records[place]]++);
}

int main(void)
{
    begin();
    MPI_Group everyone;
    MPI_Comm_group(WORLD, &everyone);
    MPI_Win_allocate(CELLS * sizeof(long), sizeof(long), MPI_INFO_NULL, WORLD, &cells, &window);
    memset(cells, 0, CELLS * sizeof(long));
    MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
    int mode = MPI_MODE_RDWR | MPI_MODE_CREATE | MPI_MODE_EXCL;
    MPI_File_open(WORLD, "ledger", mode, MPI_INFO_NULL, &ledger);
    MPI_File_open(WORLD, "journal", mode | MPI_MODE_DELETE_ON_CLOSE, MPI_INFO_NULL, &journal);

    long round = 0;
    do {
        overlap(round);
        passive(round);
        active(round, everyone);
        files(round);
        if (++round == 5 && rank == 0)
            printf("under way\n");
    } while (agree_to_go_on("go") || round < 5);
    MPI_Barrier(WORLD);
    check_totals(round);

    MPI_File_close(&journal);
    MPI_File_close(&ledger);
    MPI_Win_free(&window);
    if (rank == 0)
        printf("all checks passed\n");
    return MPI_Finalize();
}
