! Spawns itself with Fortran's padded strings, and shares a window.
program spawns
  use mpi
  use iso_c_binding
  implicit none
  integer :: parent, children, window, error, number, unit, sum, codes(2)
  integer(MPI_ADDRESS_KIND) :: bytes
  character(16) :: word, words(2, 3)
  type(c_ptr) :: base
  integer, pointer :: cell

  call MPI_Init(error)
  call MPI_Comm_get_parent(parent, error)
  if (parent /= MPI_COMM_NULL) then
    call get_command_argument(1, word)
    number = 100 * command_argument_count() + len_trim(word)
    call MPI_Reduce(number, sum, 1, MPI_INTEGER, MPI_SUM, 0, parent, error)
    call MPI_Comm_disconnect(parent, error)
  else
    words(1, :) = [character(16) :: ' a b', 'c', ' ']
    words(2, :) = [character(16) :: 'defgh', ' ', 'never']
    call MPI_Comm_spawn('./a.out  ', words(1, :), 1, MPI_INFO_NULL, 0, MPI_COMM_SELF, children, codes, error)
    call expect(203)
    call MPI_Comm_spawn('./a.out', MPI_ARGV_NULL, 1, MPI_INFO_NULL, 0, MPI_COMM_SELF, children, MPI_ERRCODES_IGNORE, error)
    call expect(0)
    call MPI_Comm_spawn_multiple(2, [character(12) :: './a.out', './a.out'], words, [1, 1], &
                                 [MPI_INFO_NULL, MPI_INFO_NULL], 0, MPI_COMM_SELF, children, codes, error)
    call expect(308)
    bytes = 4
    call MPI_Win_allocate_shared(bytes, 4, MPI_INFO_NULL, MPI_COMM_WORLD, base, window, error)
    call MPI_Win_shared_query(window, 0, bytes, unit, base, error)
    call c_f_pointer(base, cell)
    cell = 7
    call MPI_Win_free(window, error)
    print '(a)', 'all checks passed'
  end if
  call MPI_Finalize(error)

contains
  subroutine expect(wanted)
    integer :: wanted
    call MPI_Reduce(number, sum, 1, MPI_INTEGER, MPI_SUM, MPI_ROOT, children, error)
    if (sum /= wanted) error stop 'the children have other arguments'
    call MPI_Comm_disconnect(children, error)
  end subroutine
end program
