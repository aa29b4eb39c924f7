"""`--backend mpi`: the launcher's side, and each rank's."""
