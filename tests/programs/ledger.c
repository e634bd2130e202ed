/* ledger plain|mpi-io: each step appends to files, updates them in place, and prints. Neither comes out
 * right if it is done twice. The program begins only if there is "gate-0". At three places it prints
 * "at gate N", and waits for "gate-N". */
#include <fcntl.h>

#include "common.h"

enum { STEPS_TO_A_GATE = 15, CELLS = 7 };

static void by_libc(int step, long *value)
{
    static FILE *held;
    static int cells;
    char name[32];
    if (step == 0) {
        sprintf(name, "files/held-%d", rank);
        CHECK((held = fopen(name, "w")));
        sprintf(name, "files/cells-%d", rank);
        CHECK((cells = open(name, O_RDWR | O_CREAT, 0644)) >= 0);
    }
    off_t place = step % CELLS * 5000;
    CHECK(pread(cells, value, sizeof *value, place) >= 0);
    *value += step + rank;
    CHECK(pwrite(cells, value, sizeof *value, place) == sizeof *value);
    CHECK(fprintf(held, "%ld\n", *value) > 0 && fflush(held) == 0);
    sprintf(name, "files/reopened-%d", rank);
    FILE *reopened = fopen(name, "a");
    CHECK(reopened && fprintf(reopened, "%d\n", step) > 0 && fclose(reopened) == 0);
}

static MPI_File cells = MPI_FILE_NULL;

static void by_mpi_io(int step, long *value)
{
    MPI_File frames;
    MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
    if (step == 0)
        MPI_File_open(WORLD, "files/cells", MPI_MODE_RDWR | MPI_MODE_CREATE | MPI_MODE_EXCL, MPI_INFO_NULL, &cells);
    MPI_Offset place = (step % CELLS * ranks + rank) * sizeof *value;
    MPI_File_read_at_all(cells, place, value, 1, MPI_LONG, MPI_STATUS_IGNORE);
    *value += step + rank;
    MPI_File_write_at_all(cells, place, value, 1, MPI_LONG, MPI_STATUS_IGNORE);
    MPI_File_open(WORLD, "files/frames", MPI_MODE_WRONLY | MPI_MODE_CREATE | MPI_MODE_APPEND, MPI_INFO_NULL, &frames);
    MPI_File_write_ordered(frames, value, 1, MPI_LONG, MPI_STATUS_IGNORE);
    MPI_File_close(&frames);
}

int main(int argc, char **argv)
{
    begin();
    CHECK(argc == 2 && signalled("gate-0"));
    for (int step = 0; step < 4 * STEPS_TO_A_GATE; step++) {
        long value = 0, sum;
        char gate[32];
        if (step > 0 && step % STEPS_TO_A_GATE == 0) {
            CHECK(rank > 0 || printf("at gate %d\n", step / STEPS_TO_A_GATE) > 0);
            sprintf(gate, "gate-%d", step / STEPS_TO_A_GATE);
            await(gate);
        }
        (strcmp(argv[1], "plain") ? by_mpi_io : by_libc)(step, &value);
        MPI_Allreduce(&value, &sum, 1, MPI_LONG, MPI_SUM, WORLD);
        CHECK(rank > 0 || printf("step %d: %ld\n", step, sum) > 0);
    }
    if (cells != MPI_FILE_NULL)
        MPI_File_close(&cells);
    return MPI_Finalize();
}
