/* One of several programs in a world. Rank 0 tells its standard error what each rank is, and then prints its
 * steps until the file "go" is there. */
#include "common.h"

int main(int argc, char **argv)
{
    begin();
    int *number, is_set;
    MPI_Comm_get_attr(WORLD, MPI_APPNUM, &number, &is_set);
    CHECK(is_set && ranks <= 8);
    char own[64], all[8][64];
    int len = sprintf(own, "%d", *number);
    for (int i = 0; i < argc; i++)
        len += sprintf(own + len, " %s", argv[i]);
    MPI_Gather(own, 64, MPI_CHAR, all, 64, MPI_CHAR, 0, WORLD);
    for (int i = 0; rank == 0 && i < ranks; i++)
        fprintf(stderr, "%s\n", all[i]);
    for (long step = 0; agree_to_go_on("go"); step++) {
        if (rank == 0)
            printf("step %ld\n", step);
        MPI_Barrier(WORLD);
        usleep(5000);
    }
    return MPI_Finalize();
}
