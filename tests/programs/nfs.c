/* What goes wrong on NFS alone. tests/outside/inputs/nfs.sh runs each scene. */
#include <fcntl.h>

#include "common.h"

enum { FILES = 10, HALF = 1500, WORDS = 1 << 16 };

/* nfs halves MOUNT MOUNT EXPORT: each of two ranks writes its half of a page through a mount of its
 * own. Rank 0 prints how many of the files are whole on the server. */
static void halves(char **directories)
{
    char name[256], expected[2 * HALF], found[2 * HALF + 1];
    int whole = 0;
    MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
    for (int number = 0; number < FILES; number++) {
        MPI_File file;
        memset(expected, 'a' + number, HALF), memset(expected + HALF, 'A' + number, HALF);
        snprintf(name, sizeof name, "%s/%d", directories[rank], number);
        MPI_File_open(WORLD, name, MPI_MODE_WRONLY | MPI_MODE_CREATE, MPI_INFO_NULL, &file);
        MPI_File_write_at_all(file, rank * HALF, expected + rank * HALF, HALF, MPI_BYTE, MPI_STATUS_IGNORE);
        MPI_File_close(&file);
        MPI_Barrier(WORLD);
        snprintf(name, sizeof name, "%s/%d", directories[2], number);
        int stored = open(name, O_RDONLY);
        whole += read(stored, found, sizeof found) == sizeof expected && !memcmp(found, expected, sizeof expected);
        close(stored);
    }
    if (rank == 0)
        printf("%d whole\n", whole);
}

/* nfs scratch DIRECTORY: holds an unlinked file there, which NFS keeps under another name. It begins
 * only if there is "begin", and reads the file back once there is "go". */
static void scratch(const char *directory)
{
    static int words[WORDS], found[WORDS];
    char name[256];
    snprintf(name, sizeof name, "%s/scratch-XXXXXX", directory);
    int file = mkstemp(name);
    CHECK(signalled("begin") && file >= 0 && unlink(name) == 0);
    for (int word = 0; word < WORDS; word++)
        words[word] = word;
    CHECK(write(file, words, sizeof words) == sizeof words && puts("ready") > 0);
    /* The file goes on changing after each image. */
    for (; !signalled("go"); usleep(50000))
        CHECK(pwrite(file, words, sizeof *words, 0) == sizeof *words);
    CHECK(write(file, words, sizeof words) == sizeof words && lseek(file, 0, SEEK_END) == 2 * sizeof words);
    for (int half = 0; half < 2; half++)
        CHECK(pread(file, found, sizeof found, half * sizeof found) == sizeof found && !memcmp(found, words, sizeof words));
    puts("read back");
}

int main(int argc, char **argv)
{
    begin();
    CHECK(argc > 2);
    if (!strcmp(argv[1], "halves"))
        halves(argv + 2);
    else
        scratch(argv[2]);
    return MPI_Finalize();
}
