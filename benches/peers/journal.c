/* journal write FILE: writes 1 GiB through stdio in buffers of 64 KiB, and flushes it to the disk.
 * journal fill FILE: the same, with no flush to the disk.
 * journal read: prints the microseconds that a read of one byte takes. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { BUFFER = 64 << 10, BUFFERS = 16 << 10, READS = 3000000 };

static double seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

int main(int argc, char **argv)
{
    static char data[BUFFER], buffer[BUFFER];
    if (argc == 3) {
        FILE *file = fopen(argv[2], "w");
        if (!file || setvbuf(file, buffer, _IOFBF, BUFFER))
            return 1;
        memset(data, 'x', BUFFER);
        for (int count = 0; count < BUFFERS; count++)
            fwrite(data, 1, BUFFER, file);
        return ferror(file) || fflush(file) || (!strcmp(argv[1], "write") && fsync(fileno(file))) || fclose(file);
    }
    int zero = open("/dev/zero", O_RDONLY);
    double began = seconds();
    for (int count = 0; count < READS; count++)
        if (read(zero, data, 1) != 1)
            return 1;
    printf("%.4f\n", 1e6 * (seconds() - began) / READS);
    return 0;
}
