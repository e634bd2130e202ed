! What Fortran passes in its own way: strings, indices, marks and sizes. -DBINDING is as in bindings.F90.
#if BINDING == 2008
#define HANDLE(kind) type(kind)
#else
#define HANDLE(kind) integer
#endif

program conventions
#if BINDING == 2008
  use mpi_f08
#elif BINDING == 90
  use mpi
#endif
  use iso_c_binding
  implicit none
#if BINDING == 77
  include 'mpif.h'
#endif
  integer :: rank, ranks, error, provided

  call MPI_Init_thread(MPI_THREAD_FUNNELED, provided, error)
  call check(provided == MPI_THREAD_FUNNELED .and. error == MPI_SUCCESS, 'the level is provided')
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, error)
  call strings
  call indices
  call marks
  call memory
  call files
  call errors
#if BINDING != 2008
  call first_attributes
#endif
  call MPI_Pcontrol(1)
  call check(MPI_Wtime() >= 0 .and. MPI_Wtick() > 0, 'the clock is a function')
  if (rank == 0) print '(a)', 'all checks passed'
  call MPI_Finalize(error)

contains
  subroutine check(condition, what)
    logical :: condition
    character(*) :: what
    if (condition) return
    write (0, *) 'not true: ', what
    call MPI_Abort(MPI_COMM_WORLD, 99, error)
  end subroutine

  subroutine strings
    HANDLE(MPI_Info) :: info
    character(MPI_MAX_OBJECT_NAME) :: name
    character(MPI_MAX_INFO_KEY) :: key
    character(12) :: value
    integer :: length
    logical :: flag
    name = repeat('x', len(name))
    call MPI_Comm_get_name(MPI_COMM_WORLD, name, length, error)
    call check(name == 'MPI_COMM_WORLD' .and. length == 14, 'a name is filled up with blanks')
    call MPI_Info_create(info, error)
    call MPI_Info_set(info, '  colour ', ' sea green   ', error)
    call MPI_Info_get_valuelen(info, 'colour', length, flag, error)
    call check(flag .and. length == 9, 'blanks around a key and a value do not count')
    value = 'xxxxxxxxxxxx'
    call MPI_Info_get(info, 'colour', 11, value(1:11), flag, error)
    call check(flag .and. value == 'sea green  x', 'nothing is written beyond a string')
    call MPI_Info_get_nthkey(info, 0, key, error)
    call check(key == 'colour', 'keys are numbered from zero')
    call MPI_Info_free(info, error)
    call check(info == MPI_INFO_NULL, 'a freed handle is null')
  end subroutine

  subroutine indices
    HANDLE(MPI_Request) :: requests(3)
    integer :: which, done, places(3)
    integer, volatile :: got
    logical :: flag
    requests = MPI_REQUEST_NULL
    call MPI_Irecv(got, 1, MPI_INTEGER, rank, 0, MPI_COMM_WORLD, requests(3), error)
    call MPI_Send(7, 1, MPI_INTEGER, rank, 0, MPI_COMM_WORLD, error)
    call MPI_Waitany(3, requests, which, MPI_STATUS_IGNORE, error)
    call check(which == 3 .and. got == 7 .and. requests(3) == MPI_REQUEST_NULL, 'indices begin at one')
    call MPI_Irecv(got, 1, MPI_INTEGER, rank, 0, MPI_COMM_WORLD, requests(1), error)
    call MPI_Send(8, 1, MPI_INTEGER, rank, 0, MPI_COMM_WORLD, error)
    call MPI_Waitsome(3, requests, done, places, MPI_STATUSES_IGNORE, error)
    call check(done == 1 .and. places(1) == 1 .and. got == 8, 'those of several do too')
    call MPI_Testany(3, requests, which, flag, MPI_STATUS_IGNORE, error)
    call check(flag .and. which == MPI_UNDEFINED, 'no index is undefined')
  end subroutine

  subroutine marks
    HANDLE(MPI_Datatype) :: absolute
    integer(MPI_ADDRESS_KIND) :: place(1)
    integer, volatile :: number
    integer :: bytes
    complex(8) :: waves(2, 2)
    number = merge(31, 0, rank == 0)
    call MPI_Get_address(number, place(1), error)
    call MPI_Type_create_struct(1, [1], place, [MPI_INTEGER], absolute, error)
    call MPI_Type_commit(absolute, error)
    call MPI_Bcast(MPI_BOTTOM, 1, absolute, 0, MPI_COMM_WORLD, error)
    call check(number == 31, 'an address counts from MPI_BOTTOM')
    call MPI_Type_free(absolute, error)
    call check(MPI_Aint_diff(MPI_Aint_add(place(1), 12_8), place(1)) == 12, 'addresses are added')
    call MPI_Sizeof(waves, bytes, error)
    call check(bytes == 16, 'an element has its size')
  end subroutine

  subroutine memory
    HANDLE(MPI_Win) :: window
    type(c_ptr) :: base
    integer, pointer :: cell
    integer(MPI_ADDRESS_KIND) :: value
    integer :: room(100), bytes
    logical :: flag
    call MPI_Win_allocate(4_8, 4, MPI_INFO_NULL, MPI_COMM_WORLD, base, window, error)
    call c_f_pointer(base, cell)
    call MPI_Win_get_attr(window, MPI_WIN_BASE, value, flag, error)
    call check(flag .and. value == transfer(base, value), 'the base is an address')
    call MPI_Win_fence(0, window, error)
    call MPI_Put(rank, 1, MPI_INTEGER, mod(rank + 1, ranks), 0_8, 1, MPI_INTEGER, window, error)
    call MPI_Win_fence(0, window, error)
    call MPI_F_sync_reg(cell)
    call check(cell == mod(rank + ranks - 1, ranks), 'the neighbour has written')
    call MPI_Win_free(window, error)
    call MPI_Buffer_attach(room, 400, error)
#if BINDING == 2008
    call MPI_Buffer_detach(base, bytes, error)
    call check(bytes == 400, 'the buffer is told again')
#else
    room(1:2) = 5
    call MPI_Buffer_detach(room(1), bytes, error)
    call check(bytes == 400 .and. all(room(1:2) == 5), 'no address is stored')
#endif
  end subroutine

  subroutine files
    HANDLE(MPI_File) :: file
    integer :: numbers(ranks), place
    integer(MPI_OFFSET_KIND) :: bytes
    call MPI_File_open(MPI_COMM_WORLD, 'numbers   ', MPI_MODE_CREATE + MPI_MODE_RDWR, MPI_INFO_NULL, file, error)
    call MPI_File_set_view(file, 0_8, MPI_INTEGER, MPI_INTEGER, 'native', MPI_INFO_NULL, error)
    call MPI_File_write_at_all(file, int(rank, 8), rank, 1, MPI_INTEGER, MPI_STATUS_IGNORE, error)
    call MPI_File_close(file, error)
    call MPI_File_open(MPI_COMM_WORLD, 'numbers', MPI_MODE_RDONLY, MPI_INFO_NULL, file, error)
    call MPI_File_get_size(file, bytes, error)
    call MPI_File_read(file, numbers, ranks, MPI_INTEGER, MPI_STATUS_IGNORE, error)
    call check(bytes == 4 * ranks .and. all(numbers == [(place, place = 0, ranks - 1)]), 'the file is read back')
    call MPI_File_close(file, error)
  end subroutine

  subroutine errors
    character(MPI_MAX_ERROR_STRING) :: words
    integer :: code, class, length
    call MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN, error)
    call MPI_Send(rank, 1, MPI_INTEGER, 0, -7, MPI_COMM_WORLD, code)
    call MPI_Error_class(code, class, error)
    call check(class == MPI_ERR_TAG, 'the code comes back')
    call MPI_Add_error_class(class, error)
    call MPI_Add_error_string(class, 'out of luck  ', error)
    call MPI_Error_string(class, words, length, error)
    call check(words == 'out of luck' .and. length == 11 .and. class > MPI_ERR_LASTCODE, 'a class is added')
  end subroutine

#if BINDING != 2008
  subroutine first_attributes
    integer :: key, copy, values(2)
    logical :: flag
    call MPI_Keyval_create(MPI_DUP_FN, MPI_NULL_DELETE_FN, key, 0, error)
    call MPI_Attr_put(MPI_COMM_WORLD, key, -5, error)
    call MPI_Comm_dup(MPI_COMM_WORLD, copy, error)
    values = 9
    call MPI_Attr_get(copy, key, values(1), flag, error)
    call check(flag .and. all(values == [-5, 9]), 'an attribute of MPI 1 is a plain integer')
    call MPI_Comm_free(copy, error)
  end subroutine
#endif
end program
