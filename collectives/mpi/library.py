"""Loads the MPI library, or says how to get one."""

import atexit
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from collectives.errors import UnsupportedError
from collectives.registry import peers_started_by_mpi_launcher, started_by_mpi_launcher

__tracebackhide__ = True

HOW_TO_GET_MPI = (
    "Run `pip install mpich`, or install a system MPI such as Debian's openmpi-bin. "
    "Emulated ranks need neither."
)
NO_MPI4PY = (
    "MPI was asked for, but mpi4py is not installed. Install fakehccl with its `mpich` extra, "
    "or with its `mpi` extra if the system has an MPI. Emulated ranks need neither."
)

# Open MPI's TCP transport listens on every interface whatever it is told, so it is left out.
_ONE_HOST = {
    "OMPI_MCA_btl": "self,vader",
    "UCX_TLS": "^tcp",
    "FI_TCP_IFACE": "lo",
    "FI_SOCKETS_IFACE": "lo",
}
_LOCAL_AND_WHOLE_SIZES = (
    ("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE"),
    ("MPI_LOCALNRANKS", "PMI_SIZE"),
)


@functools.cache
def load() -> Any:
    """mpi4py's `MPI` module, initialised."""
    require_mpi4py()
    import mpi4py

    with _settings_for_one_host():
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise UnsupportedError(f"no MPI library could be loaded. {HOW_TO_GET_MPI}") from error
        if not MPI.Is_initialized():
            MPI.Init_thread()
            if mpi4py.rc.finalize is None:  # else mpi4py finalizes, or the program will
                atexit.register(_finalize, MPI, os.getpid())
    sign = peers_started_by_mpi_launcher()
    if sign and not MPI.Is_finalized() and MPI.COMM_WORLD.size == 1:
        raise UnsupportedError(
            f"the launcher started several processes ({sign}), but {MPI.get_vendor()[0]}, "
            "which mpi4py loaded, sees one. They come from different MPIs: use that "
            "library's own mpiexec, or `fakehccl run --backend mpi`."
        )
    return MPI


def require_mpi4py() -> None:
    try:
        import mpi4py  # noqa: F401 (the package alone does not load MPI)
    except ImportError as error:
        raise UnsupportedError(NO_MPI4PY) from error


@contextmanager
def _settings_for_one_host() -> Iterator[None]:
    """Keep the ranks of a one-host job off the network. The user's own settings come first."""
    is_one_host = not started_by_mpi_launcher() or any(
        local in os.environ and os.environ[local] == os.environ.get(whole)
        for local, whole in _LOCAL_AND_WHOLE_SIZES
    )
    added = _ONE_HOST.keys() - os.environ.keys() if is_one_host else ()
    os.environ.update({name: _ONE_HOST[name] for name in added})
    try:
        yield
    finally:  # a job that this process starts may span hosts
        for name in added:
            os.environ.pop(name, None)


def _finalize(mpi: Any, pid: int) -> None:
    if os.getpid() == pid and not mpi.Is_finalized():
        mpi.Finalize()
