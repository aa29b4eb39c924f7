"""The MPI backend. Importing this package does not load MPI."""

from collectives.mpi.world import from_mpi4py, to_mpi4py

__all__ = ["from_mpi4py", "to_mpi4py"]
