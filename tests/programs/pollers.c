/* Ranks poll for a message that nobody sends, until the file "go" is there. With an argument, rank 0 goes
 * straight to MPI_Finalize instead, as after an exception. */
#include "common.h"

int main(int argc, char **argv)
{
    (void)argv;
    begin();
    for (int found; (rank > 0 || argc == 1) && !signalled("go"); usleep(1000))
        MPI_Iprobe((rank + 1) % ranks, 7, WORLD, &found, MPI_STATUS_IGNORE);
    return MPI_Finalize();
}
