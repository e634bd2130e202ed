/* A profiler's calls, and a session, both before MPI_Init. Rank 0 prints its steps until the file "go" is
 * there. With an argument, MPI_Init is never called. */
#include "common.h"

static void tool_interface(void)
{
    int level, counts[3] = {1, 1, 1};
    CHECK(MPI_T_cvar_get_num(counts) == MPI_T_ERR_NOT_INITIALIZED);
    CHECK(MPI_T_init_thread(MPI_THREAD_SINGLE, &level) == MPI_SUCCESS);
    CHECK(!MPI_T_cvar_get_num(&counts[0]) && !MPI_T_pvar_get_num(&counts[1]) && !MPI_T_category_get_num(&counts[2]));
    CHECK(!counts[0] && !counts[1] && !counts[2]);
    CHECK(MPI_T_cvar_get_index("eager_limit", counts) == MPI_T_ERR_INVALID_NAME);
    MPI_T_pvar_session session;
    CHECK(!MPI_T_pvar_session_create(&session) && !MPI_T_pvar_session_free(&session));
    CHECK(MPI_T_finalize() == MPI_SUCCESS && MPI_T_finalize() == MPI_T_ERR_NOT_INITIALIZED);
}

int main(int argc, char **argv)
{
    (void)argv;
    setvbuf(stdout, NULL, _IOLBF, 0);
    tool_interface();
    MPI_Session session;
    MPI_Group group;
    MPI_Comm all;
    int is_initialized, more;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
    MPI_Comm_create_from_group(group, "all", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &all);
    MPI_Group_free(&group);
    MPI_Comm_rank(all, &rank);
    MPI_Comm_size(all, &ranks);
    MPI_Initialized(&is_initialized);
    CHECK(!is_initialized);
    if (argc == 1) {
        begin();
        MPI_Barrier(WORLD);
        MPI_Finalize();
    }
    for (long step = 0;; step++) {
        more = rank != ranks - 1 || !signalled("go");
        MPI_Allreduce(MPI_IN_PLACE, &more, 1, MPI_INT, MPI_LAND, all);
        if (!more)
            break;
        if (rank == 0)
            printf("step %ld\n", step);
        usleep(5000);
    }
    MPI_Comm_free(&all);
    return MPI_Session_finalize(&session);
}
