/* The C half of languages.f90. */
#include "common.h"

void in_c_(MPI_Fint *comm, MPI_Fint *key, MPI_Fint *status, MPI_Fint *ignored, MPI_Fint *code, MPI_Fint *pair,
           MPI_Fint *request)
{
    static int received;
    MPI_Comm own = MPI_Comm_f2c(*comm);
    MPI_Aint *value;
    MPI_Status converted;
    MPI_Datatype made;
    MPI_Request posted;
    char words[MPI_MAX_ERROR_STRING];
    int flag, count;

    MPI_Comm_rank(own, &rank);
    MPI_Comm_get_attr(own, *key, &value, &flag);
    CHECK(flag && *value == 1L << 40);
    MPI_Status_f2c(status, &converted);
    MPI_Get_count(&converted, MPI_INTEGER, &count);
    CHECK(converted.MPI_TAG == 5 && count == 2);
    CHECK(ignored == MPI_F_STATUS_IGNORE);
    MPI_Error_string(*code, words, &count);
    CHECK(!strcmp(words, "from Fortran"));
    MPI_Type_contiguous(2, MPI_INT, &made);
    *pair = MPI_Type_c2f(made);
    MPI_Irecv(&received, 1, MPI_INTEGER, rank, 6, own, &posted);
    *request = MPI_Request_c2f(posted);
}
