/* Writes files through MPI-IO, and removes, empties and renames them through libc, as programs that
 * save snapshots do. Then it waits for the file "go", and checks them all. */
#include <fcntl.h>

#include "common.h"

enum { ROUNDS = 3 };

static void write_part(const char *name, int mode, MPI_Offset offset, int value)
{
    MPI_File file;
    MPI_Barrier(WORLD);
    MPI_File_open(WORLD, name, MPI_MODE_WRONLY | MPI_MODE_CREATE | mode, MPI_INFO_NULL, &file);
    MPI_File_seek(file, offset + rank * sizeof value, MPI_SEEK_CUR);
    MPI_File_write_all(file, &value, 1, MPI_INT, MPI_STATUS_IGNORE);
    MPI_File_close(&file);
}

/* The file has `rounds` rows of a number for each rank, counted from `first`. */
static void check(const char *name, const char *head, int first, int rounds)
{
    FILE *file = fopen(name, "r");
    CHECK(file);
    for (; *head; head++)
        CHECK(fgetc(file) == *head);
    for (int place = 0, value; place < rounds * ranks; place++)
        CHECK(fread(&value, sizeof value, 1, file) == 1 && value == first * ranks + place);
    CHECK(fgetc(file) == EOF);
    fclose(file);
}

int main(void)
{
    begin();
    MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
    char name[] = "snapshot0";
    for (int round = 0; round < ROUNDS; round++, name[8]++) {
        int value = round * ranks + rank;
        if (rank == 0) {
            FILE *headed = fopen("headed", "w");
            CHECK(headed && fputs("head????", headed) >= 0 && fclose(headed) == 0);
            int emptied = open("emptied", O_WRONLY | O_CREAT, 0644);
            CHECK(ftruncate(emptied, 0) == 0 && close(emptied) == 0);
            CHECK(round == 0 || open("appended", O_WRONLY | O_CREAT | O_EXCL, 0644) < 0);
            FILE *draft = fopen("draft", "w");
            CHECK(draft && fputs("head", draft) >= 0 && fclose(draft) == 0);
            remove("removed");
            CHECK(round == 0 || MPI_File_delete("deleted", MPI_INFO_NULL) == MPI_SUCCESS);
        }
        write_part("headed", 0, 4, value);
        write_part("removed", MPI_MODE_EXCL, 0, value);
        write_part("deleted", MPI_MODE_EXCL, 0, value);
        write_part("appended", MPI_MODE_APPEND, 0, value);
        write_part("unfinished", 0, 0, value);
        CHECK(rank != 0 || rename("unfinished", name) == 0);
        write_part("emptied", 0, 0, value);
        write_part("draft", 0, 4, value);
        if (rank == 0) {
            rename("newest", "older");
            CHECK(rename("draft", "newest") == 0);
        }
    }
    /* This one is emptied early, and written to its end only after the replay. */
    FILE *late = rank == 0 ? fopen("late", "w") : NULL;
    CHECK(!late || (fputs("he", late) >= 0 && fflush(late) == 0));
    write_part("late", 0, 4, rank);
    MPI_Barrier(WORLD);
    if (rank == 0)
        printf("written\n");
    while (agree_to_go_on("go"))
        usleep(2000);
    CHECK(!late || (fputs("ad", late) >= 0 && fclose(late) == 0));
    MPI_Barrier(WORLD);

    CHECK(access("draft", F_OK) != 0);
    check("late", "head", 0, 1);
    check("newest", "head", ROUNDS - 1, 1);
    check("older", "head", ROUNDS - 2, 1);
    check("emptied", "", ROUNDS - 1, 1);
    check("headed", "head", ROUNDS - 1, 1);
    check("removed", "", ROUNDS - 1, 1);
    check("deleted", "", ROUNDS - 1, 1);
    check("appended", "", 0, ROUNDS);
    for (int round = 0; round < ROUNDS; round++) {
        name[8] = '0' + round;
        check(name, "", round, 1);
    }
    if (rank == 0)
        printf("all checks passed\n");
    return MPI_Finalize();
}
