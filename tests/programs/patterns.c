/* patterns SCENE [WAY]: what ranks commonly do with files. tests/system/patterns.rs runs each scene. */
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <glob.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <x86intrin.h>

#include "common.h"

enum { STEPS = 20 };

/* Rank 0 removes the output directory and makes it anew. Then each rank writes its own file there. */
static void clear(void)
{
    char name[32];
    CHECK(rank > 0 || (system("rm -r out") == 0 && mkdir("out", 0755) == 0));
    MPI_Barrier(WORLD);
    sprintf(name, "out/%d", rank);
    FILE *file = fopen(name, "w");
    for (int step = 0; step < STEPS; step++, MPI_Barrier(WORLD))
        CHECK(file && fprintf(file, "%d\n", step) > 0 && fflush(file) == 0);
    CHECK(fclose(file) == 0);
}

/* Binaries that were built for an old glibc call this in place of stat. */
int old_stat(int version, const char *path, struct stat *found);
__asm__(".symver old_stat, __xstat@GLIBC_2.2.5");

static int finds_what_was_made(int way)
{
    struct stat found;
    struct statx more;
    struct dirent **names;
    glob_t matches;
    char bytes[8];
    switch (way) {
    case 1: return stat("made/file", &found) == 0;
    case 2: return stat("grown", &found) == 0 && found.st_size == 7;
    case 3: return lstat("made/link", &found) == 0;
    case 4: return old_stat(1, "made/file", &found) == 0;
    case 5: return fstatat(open("made", O_PATH), "file", &found, 0) == 0;
    case 6: return statx(AT_FDCWD, "made/file", 0, STATX_SIZE, &more) == 0 && more.stx_size == 4;
    case 7: return syscall(SYS_faccessat, AT_FDCWD, "made/file", R_OK) == 0;
    case 8: return read(open("made/link", O_RDONLY), bytes, sizeof bytes) == 4;
    case 9: return readlink("made/link", bytes, sizeof bytes) == 4;
    case 10: return realpath("made/link", NULL) != NULL;
    case 11: return scandir("made", &names, NULL, NULL) == 5;
    case 12: return glob("made/f*", 0, NULL, &matches) == 0;
    case 13: return chdir("made/directory") == 0;
    case 14: return access("removed", F_OK) != 0;
    default: return system("find made -type f | grep -q file") == 0;
    }
}

/* Rank 0 changes files and says so. Each other rank looks in its own way once there is "go". If there
 * is "slow", rank 0 first waits for "again", which holds its replay back. */
static void lookups(void)
{
    int word = 0, found = 0, all_found;
    if (rank == 0) {
        if (signalled("slow"))
            await("again");
        FILE *made = fopen("made/file", "w"), *grown = fopen("grown", "a");
        CHECK(made && grown && fputs("text", made) >= 0 && fputs("more", grown) >= 0);
        CHECK(fclose(made) == 0 && fclose(grown) == 0 && unlink("removed") == 0);
        CHECK(symlink("file", "made/link") == 0 && mkdir("made/directory", 0755) == 0);
        for (int peer = 1; peer < ranks; peer++)
            MPI_Send(&word, 1, MPI_INT, peer, 0, WORLD);
    } else {
        MPI_Recv(&word, 1, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
        puts("told");
        await("go");
        puts("looking");
        found = finds_what_was_made(rank) << rank;
    }
    MPI_Reduce(&found, &all_found, 1, MPI_INT, MPI_BOR, 0, WORLD);
    for (int way = 1; rank == 0 && way < ranks; way++)
        if (!(all_found >> way & 1))
            printf("way %d failed\n", way);
}

/* Ranks append to "table" in turn, and the tasks of an array as they come. A header goes first if
 * the file is "empty" or "absent", as WAY says. By the way "unrepeatable" each line ends in the cycle
 * counter. Halfway, all wait for "go". Tasks but the first begin when there is "begin". */
static void append(const char *way)
{
    int task = getenv("CMDE_TASK_ID") ? atoi(getenv("CMDE_TASK_ID")) : 0;
    if (task > 0)
        await("begin");
    for (int step = 0; step < STEPS; step++, MPI_Barrier(WORLD)) {
        if (step == STEPS / 2) {
            CHECK(rank > 0 || puts("ready") > 0);
            await("go");
        }
        if (step % ranks != rank)
            continue;
        int is_new = !strcmp(way, "absent") && access("table", F_OK) != 0;
        FILE *table = fopen("table", "a");
        CHECK(table);
        if (is_new || (!strcmp(way, "empty") && fseek(table, 0, SEEK_END) == 0 && ftell(table) == 0))
            fputs("header\n", table);
        fprintf(table, "task %d step %d", task, step);
        if (!strcmp(way, "unrepeatable"))
            fprintf(table, " at %llu", __rdtsc());
        CHECK(fputc('\n', table) > 0 && fclose(table) == 0);
    }
}

static void put(const char *name, const char *mode, long value)
{
    FILE *file = fopen(name, mode);
    CHECK(file && fprintf(file, "%ld\n", value) > 0 && fclose(file) == 0);
}

/* In DIRECTORY: a file for each rank, rank 0's log, restart files that are written and renamed, input
 * that all read, and one file that all write through MPI-IO. */
static void usual(const char *directory)
{
    char own[32], draft[32], restart[32];
    long state = rank, sum;
    MPI_File series;
    CHECK(chdir(directory) == 0);
    sprintf(own, "rank-%d", rank), sprintf(draft, "draft-%d", rank), sprintf(restart, "restart-%d", rank);
    FILE *held = fopen(own, "w");
    CHECK(MPI_File_open(WORLD, "series", MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &series) == 0);
    for (int step = 0; step < 2 * STEPS; step++) {
        FILE *input = fopen("../input", "r");
        CHECK(input && fscanf(input, "%ld", &sum) == 1 && fclose(input) == 0);
        state += sum;
        MPI_Allreduce(&state, &sum, 1, MPI_LONG, MPI_SUM, WORLD);
        CHECK(held && fprintf(held, "%ld\n", state) > 0 && fflush(held) == 0);
        if (rank == 0)
            put("log", "a", sum), printf("%ld\n", sum);
        put(draft, "w", state);
        CHECK(rename(draft, restart) == 0);
        MPI_Offset place = (step * ranks + rank) * sizeof state;
        CHECK(MPI_File_write_at_all(series, place, &state, 1, MPI_LONG, MPI_STATUS_IGNORE) == 0);
        if (step == STEPS) {
            CHECK(rank > 0 || puts("ready") > 0);
            await("../go");
        }
    }
    CHECK(fclose(held) == 0 && MPI_File_close(&series) == 0);
}

int main(int argc, char **argv)
{
    begin();
    CHECK(argc > 1);
    if (!strcmp(argv[1], "clear"))
        clear();
    else if (!strcmp(argv[1], "lookups"))
        lookups();
    else if (!strcmp(argv[1], "append"))
        append(argv[2]);
    else
        usual(argv[2]);
    return MPI_Finalize();
}
