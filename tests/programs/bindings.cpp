// Callbacks and exceptions through an MPI's C++ library. With an argument, it only reduces.
#include <mpi.h>

#include <cstdio>

static int deleted, raised;

static void subtract(const void *lower, void *higher, int, const MPI::Datatype &)
{
    *static_cast<int *>(higher) = *static_cast<const int *>(lower) - *static_cast<int *>(higher);
}

static int copy(const MPI::Comm &, int, void *, void *old, void *made, bool &flag)
{
    *static_cast<void **>(made) = old;
    flag = true;
    return MPI::SUCCESS;
}

static int forget(MPI::Comm &, int, void *value, void *)
{
    deleted = *static_cast<int *>(value);
    return MPI::SUCCESS;
}

static void note(MPI::Comm &, int *code, ...)
{
    raised = MPI::Get_error_class(*code);
}

int main(int words, char **)
{
    MPI::Init();
    int rank = MPI::COMM_WORLD.Get_rank(), own = 5 - 2 * rank, difference, seven = 7, thrown = 0;
    MPI::Op operation;
    operation.Init(subtract, false);
    MPI::COMM_WORLD.Allreduce(&own, &difference, 1, MPI::INT, operation);
    if (words > 1) {
        if (rank == 0)
            std::printf("%d\n", difference);
        return MPI_Finalize();
    }

    MPI::COMM_WORLD.Set_attr(MPI::Comm::Create_keyval(copy, forget, nullptr), &seven);
    MPI::Intracomm other = MPI::COMM_WORLD.Dup();
    other.Set_errhandler(MPI::Comm::Create_errhandler(note));
    MPI_Send(&own, 1, MPI_INT, 0, -5, other);
    other.Set_errhandler(MPI::ERRORS_THROW_EXCEPTIONS);
    try {
        other.Send(&own, 1, MPI::INT, 9, 0);
    } catch (MPI::Exception &error) {
        thrown = error.Get_error_class();
    }
    other.Free();
    if (rank == 0)
        std::printf("%d %d %d %d\n", difference, deleted, raised == MPI::ERR_TAG, thrown == MPI::ERR_RANK);
    MPI::Finalize();
}
