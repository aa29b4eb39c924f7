"""`--emulate-mpi`: a whole pytest session on each emulated rank, as under mpiexec."""
