/* Holds so many MiB of random bytes, and up to 16 of zeros. It reads orders from the link "order", and
 * repeats each when it is done: "ping" removes the link, "change" alters one page in twenty, and "watch" reports, at the next
 * order, the longest time that it was stopped. When there is a file "go", it adds all up and ends. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static uint64_t state;

static uint64_t draw(void)
{
    state ^= state << 13, state ^= state >> 7, state ^= state << 17;
    return state;
}

/* Past libc, whose readings would be logged. */
static double now_ms(void)
{
    struct timespec now;
    syscall(SYS_clock_gettime, CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

int main(int argc, char **argv)
{
    size_t words = atol(argv[argc - 1]) << 17, pages = words / 512;
    uint64_t *data = malloc(8 * words), sum = 0;
    volatile char *zeros = malloc(8 * words);
    state = 88172645463325252 + getpid();
    for (size_t i = 0; i < words; i++)
        sum += data[i] = draw();
    for (size_t page = 0; page < pages && page < 4096; page++)
        zeros[4096 * page] = 0;
    setvbuf(stdout, NULL, _IOLBF, 0);
    puts("ready");
    double longest = 0, last = now_ms();
    for (char done[32] = "", order[32] = ""; access("go", F_OK); strcpy(done, order)) {
        ssize_t len = readlink("order", order, sizeof order - 1);
        order[len < 0 ? 0 : len] = 0;
        double gap = now_ms() - last;
        last += gap, longest = gap > longest ? gap : longest;
        if (!strcmp(order, done)) {
            usleep(200);
            continue;
        }
        if (!strcmp(order, "ping"))
            syscall(SYS_unlink, "order");
        if (!strcmp(done, "watch"))
            printf("stopped %f\n", longest);
        for (size_t i = 0; !strcmp(order, "change") && i < pages / 20; i++)
            data[(20 * i + draw() % 20) * 512]++, sum++;
        printf("%s\n", order);
        longest = 0, last = now_ms();
    }
    for (size_t i = 0; i < words; i++)
        sum -= data[i];
    return puts(sum ? "the sum is wrong" : "the sum is right") < 0 || sum;
}
