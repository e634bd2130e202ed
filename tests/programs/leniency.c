/* What the standard forbids or leaves open, and Open MPI lets programs rely on. */
#include "common.h"

int main(void)
{
    int one = 1, got;
    unsigned char byte;
    MPI_Request requests[2];
    MPI_Status statuses[2];

    begin();
    MPI_Allreduce(&one, &one, 1, MPI_INT, MPI_SUM, WORLD);
    CHECK(one == ranks);
    MPI_Scan(&one, &one, 1, MPI_INT, MPI_SUM, WORLD);
    CHECK(one == ranks * (rank + 1));
    byte = rank + 1;
    MPI_Allreduce(MPI_IN_PLACE, &byte, 1, MPI_BYTE, MPI_SUM, WORLD);
    CHECK(byte == ranks * (ranks + 1) / 2);

    memset(statuses, 0x55, sizeof statuses);
    MPI_Irecv(&got, 1, MPI_INT, rank, 0, WORLD, &requests[0]);
    MPI_Isend(&one, 1, MPI_INT, rank, 0, WORLD, &requests[1]);
    MPI_Waitall(2, requests, statuses);
    CHECK(statuses[0].MPI_ERROR == MPI_SUCCESS && statuses[1].MPI_ERROR == MPI_SUCCESS);
    if (rank == 0)
        puts("all checks passed");
    return MPI_Finalize();
}
