/* Shared by the test programs. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD

#define CHECK(condition)                                                                 \
    do {                                                                                 \
        if (!(condition)) {                                                              \
            fprintf(stderr, "rank %d, line %d: not true: %s\n", rank, __LINE__, #condition); \
            MPI_Abort(WORLD, 99);                                                        \
        }                                                                                \
    } while (0)

static int rank, ranks;

static inline void begin(void)
{
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    setvbuf(stdout, NULL, _IOLBF, 0);
}

/* Whether the test has made this file. It lets a test hold a program at a known place. */
static inline int signalled(const char *file)
{
    return access(file, F_OK) == 0;
}

static inline void await(const char *file)
{
    while (!signalled(file))
        usleep(2000);
}

/* Collective. Whether the file is still missing. A file is not logged, so a rank that the tests
 * never kill looks for it: the last. */
static inline int agree_to_go_on(const char *file)
{
    int more = !signalled(file);
    MPI_Bcast(&more, 1, MPI_INT, ranks - 1, WORLD);
    return more;
}
