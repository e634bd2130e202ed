/* output LINES BUFFER: prints numbered lines of 1 KiB through stdio, with a buffer of so many bytes, or
 * with its own for 0. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int main(int argc, char **argv)
{
    char text[1011] = {0};
    size_t room = argc == 3 ? atol(argv[2]) : 0;
    if (argc != 3 || (room && setvbuf(stdout, malloc(room), _IOFBF, room)))
        return 1;
    memset(text, 'x', sizeof text - 1);
    for (long line = 0; line < atol(argv[1]); line++)
        printf("%012ld %s\n", line, text);
    return fflush(stdout) != 0;
}
