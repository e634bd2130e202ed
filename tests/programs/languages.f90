! Hands objects to the C of languages.c, and takes some back.
program languages
  use mpi
  implicit none
  integer :: comm, key, rank, code, pair, request, bytes, error, got(2), status(MPI_STATUS_SIZE)

  call MPI_Init(error)
  call MPI_Comm_dup(MPI_COMM_WORLD, comm, error)
  call MPI_Comm_rank(comm, rank, error)
  call MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, MPI_COMM_NULL_DELETE_FN, key, 0_8, error)
  call MPI_Comm_set_attr(comm, key, 2_8**40, error)
  call MPI_Sendrecv([1, 2], 2, MPI_INTEGER, rank, 5, got, 2, MPI_INTEGER, rank, 5, comm, status, error)
  call MPI_Add_error_class(code, error)
  call MPI_Add_error_string(code, 'from Fortran', error)
  call in_c(comm, key, status, MPI_STATUS_IGNORE, code, pair, request)
  call MPI_Type_size(pair, bytes, error)
  call MPI_Send(rank, 1, MPI_INTEGER, rank, 6, comm, error)
  call MPI_Wait(request, status, error)
  if (bytes /= 8 .or. status(MPI_TAG) /= 6 .or. request /= MPI_REQUEST_NULL) call MPI_Abort(comm, 99, error)
  if (rank == 0) print '(a)', 'all checks passed'
  call MPI_Finalize(error)
end program
