/* Each rank changes files of its own in every usual way, for as many steps as the argument says or
 * else until "go". What it writes depends on what it finds there. Rank 0 prints the count. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "common.h"

static long bump(const char *name, const char *draft)
{
    long value = 0;
    FILE *file = fopen(name, "r");
    CHECK(!file || (fscanf(file, "%ld", &value) == 1 && fclose(file) == 0));
    CHECK((file = fopen(draft, "w")) && fprintf(file, "%ld\n", ++value) > 0 && fclose(file) == 0);
    CHECK(name == draft || rename(draft, name) == 0);
    return value;
}

int main(int argc, char **argv)
{
    begin();
    char name[32], other[32];
    snprintf(name, sizeof name, "rank-%d", rank);
    CHECK(mkdir(name, 0755) == 0 && chdir(name) == 0);
    FILE *held = fopen("held", "a"), *plain = fopen("plain", "w"), *headed = fopen("headed", "w+");
    int records = open("records", O_RDWR | O_CREAT, 0644), table = open("table", O_RDWR | O_CREAT, 0644);
    CHECK(held && plain && headed && ftruncate(records, 1 << 20) == 0 && ftruncate(table, 4096) == 0);
    long *mapped = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, table, 0), step = 0, value;
    CHECK(mapped != MAP_FAILED && close(table) == 0 && fwrite(&step, sizeof step, 1, headed) == 1);
    do {
        fprintf(held, "step %ld\n", step), fprintf(plain, "step %ld\n", step);
        CHECK(step % 3 || fflush(NULL) == 0);
        FILE *reopened = fopen("reopened", "a");
        CHECK(reopened && fprintf(reopened, "step %ld\n", step) > 0 && fclose(reopened) == 0);
        CHECK(bump("rewritten", "rewritten") == step + 1 && bump("renamed", "draft") == step + 1);

        rewind(headed);
        CHECK(fread(&value, sizeof value, 1, headed) == 1 && value++ == step && fseek(headed, 0, SEEK_SET) == 0);
        CHECK(fwrite(&value, sizeof value, 1, headed) == 1 && fseek(headed, 0, SEEK_END) == 0 && fputc('x', headed) > 0);
        off_t place = step % 7 * 140000;
        CHECK(pread(records, &value, 8, place) == 8 && value++ == step / 7);
        CHECK(step % 2 ? pwrite(records, &value, 8, place) == 8 : lseek(records, place, SEEK_SET) == place && write(records, &value, 8) == 8);
        CHECK(mapped[step % 5]++ == step / 5);

        snprintf(name, sizeof name, "part-%ld", step), snprintf(other, sizeof other, "part-%ld/data", step - 3);
        CHECK(mkdir("unfinished", 0750) == 0 && bump("unfinished/data", "unfinished/data") == 1 && rename("unfinished", name) == 0);
        CHECK((unlink("newest") == 0) == (step > 0) && symlink(name, "newest") == 0);
        CHECK(step < 3 || (remove(other) == 0 && (*strchr(other, '/') = 0, rmdir(other) == 0)));
        step++;
        usleep(argc > 1 ? 0 : 2000);
    } while (argc > 1 ? step < atol(argv[1]) : agree_to_go_on("../go"));
    if (rank == 0)
        printf("%ld\n", step);
    return MPI_Finalize();
}
