! Adds numbers up with OpenMP, and keeps its state in Fortran units of each kind. It takes as many
! steps as the argument says, or else goes on until there is a file "go", and prints the count.
program units
  use omp_lib
  implicit none
  integer(8) :: step, last, total, found, i
  integer :: unit
  character(16) :: argument
  logical :: is_over

  call get_command_argument(1, argument)
  last = huge(last)
  if (argument /= '') read (argument, *) last
  open (10, file='out/sequential', status='new')
  open (11, file='out/direct', access='direct', recl=8)
  open (12, file='out/rewound', form='unformatted')
  open (13, status='scratch', access='stream')
  write (12) 0_8
  do i = 1, 5
    write (11, rec=i) 0_8
  end do
  do step = 1, last
    total = 0
    !$omp parallel do num_threads(3) reduction(+:total)
    do i = 1, 20000
      total = total + mod(i*step, 7_8) + omp_get_num_threads()
    end do
    write (10, *) step, total
    if (mod(step, 3_8) == 0) flush (10)
    read (11, rec=mod(step, 5_8) + 1) found
    write (11, rec=mod(step, 5_8) + 1) found + total
    rewind (12)
    read (12) found
    rewind (12)
    write (12) found + total
    write (13, pos=8*step - 7) total
    read (13, pos=8*(step/2) + 1) found
    open (newunit=unit, file='out/appended', position='append')
    write (unit, *) found
    close (unit)
    inquire (file='go', exist=is_over)
    if (is_over .or. step == last) exit
  end do
  print '(i0)', step
end program
