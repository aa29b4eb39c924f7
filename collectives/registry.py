"""Chooses a backend and opens the world on it."""

import functools
import numbers
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from collectives._calls.dispatch import Dispatcher
from collectives._calls.hooks import Watcher
from collectives._checks.waivers import waived_by_variable
from collectives._trace.trace import Trace, as_watchers, watch_rank
from collectives.backend import Backend
from collectives.communicator import Communicator

__tracebackhide__ = True

ENTRY_POINTS = "collectives.backends"
DEFAULT_TIMEOUT = 600

# For each launcher, the variables that count its processes, and those that number them from 0.
# A launcher may run inside another, so only the first one found is believed.
_MPI_LAUNCHERS = {
    "Open MPI": (["OMPI_COMM_WORLD_SIZE"], []),
    "Hydra, Intel MPI or Slurm's pmi2": (["PMI_SIZE"], ["PMI_RANK"]),
    "Hydra with -pmi-port": (["MPI_LOCALNRANKS"], ["PMI_ID"]),
    "MVAPICH": (["MV2_COMM_WORLD_SIZE"], []),
    "Cray PALS": (["PALS_LOCAL_SIZE"], ["PALS_RANKID"]),
    "PMIx": ([], ["PMIX_RANK"]),
}
_OTHER_SIGNS_OF_MPI = ("PMI_PORT", "HYDI_CONTROL_FD")
# A batch script has SLURM_NTASKS but no peers. Only srun sets the step's count.
_COUNTS_OF_PEERS = ("WORLD_SIZE", "RANK_SIZE", "SLURM_STEP_NUM_TASKS")


class AmbientWorld(NamedTuple):
    """The world that `fakehccl.run`, the launcher or pytest has already put this rank in."""

    name: str
    factory: Callable[..., Backend]
    watchers: Sequence[Watcher] = ()
    waived: tuple[str, ...] = ()


ambient_world: ContextVar[AmbientWorld | None] = ContextVar("ambient_world", default=None)
_process_world: AmbientWorld | None = None


def current_world() -> AmbientWorld | None:
    """The world of the rank that this code runs in, if a runner has put it in one."""
    return ambient_world.get() or _process_world


@contextmanager
def set_process_world(world: AmbientWorld) -> Iterator[None]:
    """Make `world` that of every thread, for a rank that has this process to itself.

    A new thread starts with an empty context, so `ambient_world` alone would not reach it.
    """
    global _process_world
    outer, _process_world = _process_world, world
    token = ambient_world.set(world)
    try:
        yield
    finally:
        _process_world = outer
        ambient_world.reset(token)


def init(
    backend: str | None = None,
    *,
    check: bool = True,
    ordered: bool = True,
    timeout: float | None = DEFAULT_TIMEOUT,
    trace: Trace | None = None,
) -> Communicator:
    """Return a `Communicator` of all the ranks. It may be called again, with other options.

    Inside an emulated rank or a `ranks` test, that is the rank's world. Emulated ranks accept
    `check`, `ordered` and `timeout`, but always check and reduce in order.

    Args:
        backend: "mpi", "fakehccl" or the name of an installed backend. The default is the variable
            `COLLECTIVES_BACKEND`, or else "mpi" under an MPI launcher, or else one rank alone.
        check: on MPI, False stops comparing the ranks' calls and watching their arrays. Every rank
            must pass the same value.
        ordered: on MPI, False lets MPI reduce in its own order, which can change the last bits.
        timeout: on MPI, the seconds that a call waits for a slow rank. None waits for ever.
        trace: a `Trace` to record the calls in.

    >>> comm = collectives.init()
    >>> comm.rank, comm.size
    (0, 1)
    >>> fakehccl.run(lambda _: collectives.init().rank, 3)
    [0, 1, 2]
    """
    check_options(backend, check=check, ordered=ordered, timeout=timeout)
    as_watchers(trace)
    world = current_world()
    if world is None:
        name = backend or os.environ.get("COLLECTIVES_BACKEND") or _default_backend()
        factory = find_factory(name)
    elif backend in (None, world.name):
        factory = world.factory
    else:
        raise ValueError(
            f"backend={backend!r} was asked for, but this rank already runs on {world.name!r}; "
            "call init() with no backend"
        )
    return wrap_backend(factory(check=check, ordered=ordered, timeout=timeout), world, trace)


def wrap_backend(backend: Backend, world: AmbientWorld | None, trace: Trace | None) -> Communicator:
    """A handle with the waivers and the watchers that the rank's runner has set, if it has one."""
    waived = waived_by_variable() if world is None else world.waived
    watchers = (*backend._watchers, *(() if world is None else world.watchers))
    if trace is not None and trace not in watchers:
        watchers = (*watchers, *watch_rank(trace, backend))
    return Communicator._over(Dispatcher(backend, watchers, 0, waived))


def started_by_mpi_launcher() -> bool:
    names = [name for counts, ranks in _MPI_LAUNCHERS.values() for name in counts + ranks]
    return any(name in os.environ for name in (*names, *_OTHER_SIGNS_OF_MPI))


def peers_started_by_mpi_launcher() -> str | None:
    """A variable, with its value, by which a launcher says that this process is not alone."""
    for counts, ranks in _MPI_LAUNCHERS.values():
        if any(name in os.environ for name in counts + ranks):
            # Under PMIx alone, nothing of the launcher's tells the first rank the size.
            return _first_above(counts or ["SLURM_STEP_NUM_TASKS"], 1) or _first_above(ranks, 0)
    return _first_above(["SLURM_STEP_NUM_TASKS"], 1)


def _first_above(names: Sequence[str], limit: int) -> str | None:
    for name in names:
        value = os.environ.get(name, "").strip()
        if value.isdecimal() and int(value) > limit:
            return f"{name}={value}"
    return None


def check_options(backend: object, *, timeout: object, **switches: object) -> None:
    if not isinstance(backend, str | None):
        raise TypeError(f"backend={backend!r} is not a name; pass 'mpi', 'fakehccl' or None")
    for name, value in switches.items():
        if value not in (True, False):
            raise TypeError(f"{name}={value!r} is not a bool; pass True or False")
    if timeout is None:
        return
    if not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout={timeout!r} is not a number; pass seconds, or None for no limit")
    if not float(timeout) > 0:
        raise ValueError(f"timeout={timeout} is not positive; pass seconds, or None for no limit")


def _default_backend() -> str:
    if started_by_mpi_launcher():
        return "mpi"
    if sign := _first_above(_COUNTS_OF_PEERS, 1):
        raise RuntimeError(
            f"{sign} says that this process has peers, but no MPI launcher started it "
            "and nothing chose a backend. Start it with mpiexec or `fakehccl run`, or set "
            "COLLECTIVES_BACKEND (to fakehccl, to be one rank alone)."
        )
    return "fakehccl"


@functools.cache
def find_factory(name: str) -> Callable[..., Backend]:
    from importlib.metadata import entry_points  # slow to import, and emulated ranks never ask

    installed = entry_points(group=ENTRY_POINTS)
    if name not in installed.names:
        raise ValueError(
            f"no backend is named {name!r}; pass init() or COLLECTIVES_BACKEND one of "
            f"{sorted(installed.names)}, or install a package with a {ENTRY_POINTS} entry point"
        )
    factory: Callable[..., Backend] = installed[name].load()
    return factory
