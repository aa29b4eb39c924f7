"""`--with-mpi`: every process runs pytest, in step with the rest, and the first one reports."""
