"""Loads the MPI library, or says how to get one."""

import functools
import os
from typing import Any

from collectives.errors import UnsupportedError

__tracebackhide__ = True

HOW_TO_GET_MPI = (
    "Run `pip install mpich`, or install a system MPI such as Debian's openmpi-bin. "
    "Emulated ranks need neither."
)


@functools.cache
def load() -> Any:
    """mpi4py's `MPI` module, initialised."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise UnsupportedError(f"no MPI library could be loaded. {HOW_TO_GET_MPI}") from error
    if not MPI.Is_initialized():
        MPI.Init()
    for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE"):
        if os.environ.get(name, "1") != "1" and MPI.COMM_WORLD.size == 1:
            raise UnsupportedError(
                f"the launcher started {os.environ[name]} processes, but {MPI.get_vendor()[0]}, "
                "which mpi4py loaded, sees one. They come from different MPIs: use that "
                "library's own mpiexec, or `fakehccl run --backend mpi`."
            )
    return MPI
