"""Opens communicators on MPI, for programs and for the launcher, and converts them to mpi4py's.

The other modules import MPI, which starts it. So they are imported only after `load()`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, cast

from collectives._calls import access
from collectives._calls.hooks import Watcher
from collectives._trace.trace import Trace
from collectives.backend import Backend
from collectives.communicator import Communicator
from collectives.errors import UnsupportedError
from collectives.mpi.library import load, require_mpi4py
from collectives.registry import (
    DEFAULT_TIMEOUT,
    AmbientWorld,
    check_options,
    current_world,
    init,
    set_process_world,
    wrap_backend,
)

if TYPE_CHECKING:
    from mpi4py import MPI

__all__ = [
    "check_jobs",
    "create_backend",
    "end_jobs",
    "from_mpi4py",
    "load",
    "serve_jobs",
    "to_mpi4py",
    "world_on",
]

__tracebackhide__ = True


def create_backend(
    *, check: bool = True, ordered: bool = True, timeout: float | None = DEFAULT_TIMEOUT
) -> Backend:
    """The entry point: a handle on `MPI_COMM_WORLD`."""
    load()
    from collectives.mpi import backend, lanes, process

    job = process.whole_job(timeout)
    return backend.MpiBackend(job, job.world, lanes.HandleOptions(check, ordered, timeout))


def from_mpi4py(
    c: MPI.Intracomm,
    *,
    check: bool = True,
    ordered: bool = True,
    timeout: float | None = DEFAULT_TIMEOUT,
    trace: Trace | None = None,
) -> Communicator:
    """Return a `Communicator` with the ranks of an mpi4py communicator. All of them call this.

    It works on a duplicate, so its messages never match those sent on `c`.

    Args:
        c: an mpi4py intracommunicator, such as `MPI.COMM_WORLD`.
        check: False stops comparing the ranks' calls and watching their arrays.
        ordered: False lets MPI reduce in its own order, which can change the last bits.
        timeout: the seconds that a call waits for a slow rank. None waits for ever.
        trace: a `Trace` to record the calls in.

    >>> from mpi4py import MPI
    >>> comm = from_mpi4py(MPI.COMM_WORLD)
    >>> int(comm.all_reduce(1)) == MPI.COMM_WORLD.size
    True
    """
    check_options(None, check=check, ordered=ordered, timeout=timeout)
    world = current_world()
    if (adopt := getattr(c, "_as_communicator", None)) and c:  # from the stand-in for mpi4py
        return cast(Communicator, adopt(trace))
    if world is not None and world.name != "mpi":
        raise UnsupportedError(
            f"this rank runs on {world.name!r}, which has no MPI communicators; "
            "call collectives.init(), which works on every backend"
        )
    mpi = load()
    if not isinstance(c, mpi.Intracomm):
        raise TypeError(f"c={c!r} is not an mpi4py Intracomm; pass one such as MPI.COMM_WORLD")
    if c == mpi.COMM_NULL:
        raise ValueError("c is MPI.COMM_NULL; call from_mpi4py only on the ranks that are members")
    from collectives.mpi import backend, lanes, process

    is_whole = c == mpi.COMM_WORLD
    job = process.whole_job(timeout) if is_whole else process.adopt(c, timeout)
    options = lanes.HandleOptions(check, ordered, timeout)
    handle = backend.MpiBackend(job, job.world, options, owns_channel=not is_whole)
    return wrap_backend(handle, world, trace)


def to_mpi4py(comm: Communicator) -> MPI.Intracomm:
    """Return an mpi4py communicator with the same ranks, whose messages never match `comm`'s.

    `comm.close()` does not free it. This waits for no other rank, unless a member had over 512
    groups open when `comm` was made: then every member must call it.

    Args:
        comm: a communicator on the "mpi" backend, or on emulated ranks.

    >>> comm = collectives.init("mpi")
    >>> to_mpi4py(comm).allgather(comm.rank) == list(range(comm.size))
    True
    """
    if not isinstance(comm, Communicator):
        raise TypeError(f"comm={comm!r} is not a Communicator; pass one from collectives.init()")
    handle = access.open_backend(comm, "to_mpi4py")
    if hasattr(handle, "ask_mpi") and current_world() is not None:
        require_mpi4py()
        return cast("MPI.Intracomm", import_module("mpi4py.MPI")._from_communicator(comm))
    if comm.backend != "mpi":
        raise UnsupportedError(
            f"this communicator runs on {comm.backend!r}, so it has no MPI communicator; "
            "call to_mpi4py only where comm.backend == 'mpi'"
        )
    from collectives.mpi.backend import MpiBackend

    assert isinstance(handle, MpiBackend)
    return handle.lend_spare()


@contextmanager
def world_on(
    mpi_comm: MPI.Intracomm, watchers: Sequence[Watcher] = (), waived: tuple[str, ...] = ()
) -> Iterator[Communicator]:
    """Make the processes of `mpi_comm`, which all enter, the world that `init()` gives.

    It has MPI contexts of its own, so nothing sent in it can reach a later world. A rank that
    leaves has returned or failed, as the others then hear, and it waits until all have left.
    """
    load()
    from collectives.mpi.backend import MpiBackend
    from collectives.mpi.job import RankJob, live_jobs, serve_until
    from collectives.mpi.lanes import HandleOptions
    from collectives.mpi.progress import lock

    job = RankJob(mpi_comm, tuple(range(mpi_comm.size)), DEFAULT_TIMEOUT)

    def create_backend(check: bool, ordered: bool, timeout: float | None) -> Backend:
        return MpiBackend(job, job.world, HandleOptions(check, ordered, timeout))

    try:
        with set_process_world(AmbientWorld("mpi", create_backend, watchers, waived)):
            yield init()
        with lock:
            if fault := job.find_fault():
                raise fault
            job.end(None)
    except BaseException as error:
        with lock:
            job.end(error)
        raise
    finally:
        serve_until(lambda: job not in live_jobs)


def check_jobs() -> None:
    """Raise if this rank, whose program has returned, must fail all the same, as for a leak."""
    from collectives.mpi.job import find_fault

    if fault := find_fault():
        raise fault


def end_jobs(error: BaseException | None) -> None:
    """Tell the other ranks that this one has failed with `error`, or returned. It does not wait."""
    from collectives.mpi.job import end_all

    end_all(error)


def serve_jobs() -> None:
    """Advance pending calls and answer the other ranks, once."""
    from collectives.mpi.job import serve_all

    serve_all()
