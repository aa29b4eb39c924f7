"""Finds `mpiexec`, and gives it the flags and variables that its implementation needs."""

import functools
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from collectives.errors import UnsupportedError
from collectives.mpi.library import require_mpi4py
from fakehccl.runtime.compute_threads import THREAD_COUNT_VARIABLES, one_thread_variables

# Open MPI gives ranks on other hosts only the variables that it is told to. MPICH gives them all.
_FORWARDED = (*THREAD_COUNT_VARIABLES, "PYTHONPATH", "PYTHONHASHSEED")

_PRINT_VENDOR = (
    "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI; print(MPI.get_vendor())"
)


class Command(NamedTuple):
    argv: list[str]
    environment: dict[str, str]


def mpi_command(
    size: int,
    program: Sequence[str],
    *,
    mpiexec: str | None = None,
    hostfile: str | None = None,
    flags: Sequence[str] = (),
    variables: Mapping[str, str] | None = None,
) -> Command:
    """What starts `size` processes of `program`, as root and past the core count too."""
    require_mpi4py()
    mpiexec = find_mpiexec(mpiexec)
    environment = {**os.environ, **one_thread_variables(), **(variables or {})}
    argv = [mpiexec, "-n", str(size)]
    if is_open_mpi(mpiexec):
        argv += ["--oversubscribe"] if "--oversubscribe" not in flags else []
        argv += ["--hostfile", hostfile] if hostfile else []
        forwarded = [name for name in (*_FORWARDED, *(variables or ())) if name in environment]
        argv += [word for name in forwarded for word in ("-x", name)]
        is_crowded = hostfile is None and size > _usable_cores()
        environment = _open_mpi_defaults(is_crowded) | environment
    elif hostfile:
        argv += ["-f", hostfile]
    return Command([*argv, *flags, *program], environment)


def find_mpiexec(name: str | None = None) -> str:
    """By default, the one that belongs to the library that mpi4py loads."""
    if name is not None:
        if found := shutil.which(name):
            return found
        raise ValueError(f"--mpiexec {name} is not a program that can be run; give its path")
    # mpi4py prefers this environment's own library, which need not be on the PATH.
    if own := shutil.which("mpiexec", path=sysconfig.get_path("scripts")):
        return own
    # Open MPI refuses to be started as /bin/mpiexec, where /bin links to /usr/bin.
    folders = map(os.path.realpath, os.get_exec_path())
    on_path = (shutil.which("mpiexec", path=folder) for folder in folders)
    candidates = list({os.path.realpath(path): path for path in on_path if path}.values())
    if not candidates:
        raise UnsupportedError(
            "MPI was asked for, but no mpiexec was found. Get one with `pip install mpich`, or "
            "from your system, as with `apt install openmpi-bin`. Emulated ranks need neither."
        )
    if len(candidates) > 1:
        library_is_open_mpi = _names_open_mpi(sys.executable, "-c", _PRINT_VENDOR)
        candidates.sort(key=lambda path: is_open_mpi(path) != library_is_open_mpi)
    return candidates[0]


def is_open_mpi(mpiexec: str) -> bool:
    return _names_open_mpi(mpiexec, "--version")


@functools.cache
def _names_open_mpi(*argv: str) -> bool:
    answer = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    return b"Open MPI" in answer.stdout or b"OpenRTE" in answer.stdout


def _open_mpi_defaults(is_crowded: bool) -> dict[str, str]:
    """Variables, not flags, so that the user's own flags overrule them."""
    defaults = {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        # Binding caps the user's thread count, and puts jobs that share a machine on one core.
        "OMPI_MCA_hwloc_base_binding_policy": "none",
        "PRTE_MCA_hwloc_default_binding_policy": "none",
    }
    if is_crowded:  # Open MPI may count cores that this process is not allowed to use
        defaults["OMPI_MCA_mpi_yield_when_idle"] = "1"
    return defaults


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
