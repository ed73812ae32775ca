! Rank 2 sends the wrong tag. BINDING is mpi or mpi_f08.
program stuck
  use BINDING
  integer :: rank, x, error
  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  print *, "ready"
  flush(6)
  if (rank == 2) call MPI_Send(rank, 1, MPI_INTEGER, 0, 9, MPI_COMM_WORLD, error)
  if (rank == 0) call MPI_Recv(x, 1, MPI_INTEGER, 2, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE, error)
  call MPI_Barrier(MPI_COMM_WORLD, error)
  call MPI_Finalize(error)
end program
