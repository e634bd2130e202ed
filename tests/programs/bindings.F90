! Attributes, a user operation, an error handler and a generalized request, through the binding that
! -DBINDING names: 77 for mpif.h, 90 for mpi, or 2008 for mpi_f08. It runs until the file "go" exists.
#if BINDING == 2008
#define HANDLE(kind) type(kind)
#define STATUS type(MPI_Status) :: status
#define SOURCE status%MPI_SOURCE
#else
#define HANDLE(kind) integer
#define STATUS integer :: status(MPI_STATUS_SIZE)
#define SOURCE status(MPI_SOURCE)
#endif

module callbacks
#if BINDING == 2008
  use mpi_f08
  use iso_c_binding
#elif BINDING == 90
  use mpi
#endif
  implicit none
#if BINDING == 77
  include 'mpif.h'
#endif
  integer :: deleted = 0, raised = 0, freed = 0
contains
  subroutine check(condition, what)
    logical :: condition
    character(*) :: what
    integer :: error
    if (condition) return
    write (0, *) 'not true: ', what
    call MPI_Abort(MPI_COMM_WORLD, 99, error)
  end subroutine

  ! Appends digits, which does not commute. Each element is a number and a power of ten above it.
#if BINDING == 2008
  subroutine append(lower_address, higher_address, count, datatype)
    type(c_ptr), value :: lower_address, higher_address
    integer, pointer :: lower(:), higher(:)
#else
  subroutine append(lower, higher, count, datatype)
    integer :: lower(2), higher(2)
#endif
    integer :: count
    HANDLE(MPI_Datatype) :: datatype
#if BINDING == 2008
    call c_f_pointer(lower_address, lower, [2])
    call c_f_pointer(higher_address, higher, [2])
#endif
    call check(count == 1 .and. datatype == MPI_2INTEGER, 'the operation is told its data')
    higher = [lower(1) * higher(2) + higher(1), lower(2) * higher(2)]
  end subroutine

  subroutine copy_attribute(comm, key, state, old, new, flag, error)
    HANDLE(MPI_Comm) :: comm
    integer :: key, error
    integer(MPI_ADDRESS_KIND) :: state, old, new
    logical :: flag
    new = old + 1
    flag = .true.
    error = MPI_SUCCESS
  end subroutine

  subroutine delete_attribute(comm, key, value, state, error)
    HANDLE(MPI_Comm) :: comm
    integer :: key, error
    integer(MPI_ADDRESS_KIND) :: value, state
    deleted = int(value / 2_8**32)
    error = MPI_SUCCESS
  end subroutine

  subroutine note_error(comm, code)
    HANDLE(MPI_Comm) :: comm
    integer :: code, error
    call MPI_Error_class(code, raised, error)
  end subroutine

  subroutine query_request(state, status, error)
    integer(MPI_ADDRESS_KIND) :: state
    STATUS
    integer :: error
    SOURCE = 42
    error = MPI_SUCCESS
  end subroutine

  subroutine free_request(state, error)
    integer(MPI_ADDRESS_KIND) :: state
    integer :: error
    freed = freed + 1
    error = MPI_SUCCESS
  end subroutine

  subroutine cancel_request(state, is_complete, error)
    integer(MPI_ADDRESS_KIND) :: state
    logical :: is_complete
    integer :: error
    error = MPI_SUCCESS
  end subroutine
end module

program bindings
  use callbacks
  implicit none
  integer :: rank, ranks, error, key, digits(2), passed
  integer(MPI_ADDRESS_KIND) :: value, state = 0
  logical :: flag, stop
  real(16) :: third
  HANDLE(MPI_Comm) :: copy, graph
  HANDLE(MPI_Op) :: operation
  HANDLE(MPI_Errhandler) :: handler
  HANDLE(MPI_Request) :: request
  STATUS

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, error)
  call MPI_Op_create(append, .false., operation, error)
  call MPI_Comm_create_keyval(copy_attribute, delete_attribute, key, state, error)
  call MPI_Comm_set_attr(MPI_COMM_WORLD, key, 7 * 2_8**32, error)
  call MPI_Comm_create_errhandler(note_error, handler, error)
  stop = .false.
  do while (.not. stop)
    call MPI_Comm_dup(MPI_COMM_WORLD, copy, error)
    call MPI_Comm_get_attr(copy, key, value, flag, error)
    call check(flag .and. value == 7 * 2_8**32 + 1, 'the attribute is copied')
    call MPI_Comm_get_attr(copy, MPI_TAG_UB, value, flag, error)
    call check(flag .and. value >= 32767 .and. value <= huge(0), 'a predefined attribute is a value')

    digits = [rank + 1, 10]
    call MPI_Allreduce(MPI_IN_PLACE, digits, 1, MPI_2INTEGER, operation, copy, error)
    call check(digits(1) == 123, 'the three ranks are combined in order')
    third = 1 / 3.0_16
    call MPI_Allreduce(MPI_IN_PLACE, third, 1, MPI_REAL16, MPI_SUM, copy, error)
    call check(abs(third - 1) < 1e-30_16, 'a sum keeps quadruple precision')
    call MPI_Irecv(passed, 1, MPI_INTEGER, MPI_ANY_SOURCE, 0, copy, request, error)
    call MPI_Send(rank, 1, MPI_INTEGER, mod(rank + 1, ranks), 0, copy, error)
    call MPI_Wait(request, status, error)
    call check(SOURCE == mod(rank + ranks - 1, ranks), 'the status names the source')

    call MPI_Dist_graph_create_adjacent(copy, 1, [rank], MPI_UNWEIGHTED, 1, [rank], MPI_UNWEIGHTED, &
                                        MPI_INFO_NULL, .false., graph, error)
    call MPI_Dist_graph_neighbors_count(graph, digits(1), digits(2), flag, error)
    call check(.not. flag, 'the graph has no weights')
    call MPI_Comm_free(graph, error)

    raised = 0
    call MPI_Comm_set_errhandler(copy, handler, error)
    call MPI_Send(rank, 1, MPI_INTEGER, ranks, 0, copy, error)
    call check(raised == MPI_ERR_RANK, 'the handler is called')
    freed = 0
    call MPI_Grequest_start(query_request, free_request, cancel_request, state, request, error)
    call MPI_Grequest_complete(request, error)
    call MPI_Wait(request, status, error)
    call check(SOURCE == 42 .and. freed == 1, 'the generalized request calls back')
    deleted = 0
    call MPI_Comm_free(copy, error)
    call check(deleted == 7, 'the attribute is deleted')

    if (rank == ranks - 1) inquire (file='go', exist=stop)
    call MPI_Bcast(stop, 1, MPI_LOGICAL, ranks - 1, MPI_COMM_WORLD, error)
  end do
  if (rank == 0) print '(a)', 'all checks passed'
  call MPI_Finalize(error)
end program
