"""A world that lasts for one block of code, such as one test."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from collectives._calls.hooks import Watcher
from collectives.backend import Backend
from collectives.communicator import Communicator
from collectives.mpi.library import load
from collectives.registry import DEFAULT_TIMEOUT, AmbientWorld, init, set_process_world

if TYPE_CHECKING:
    from mpi4py import MPI

__tracebackhide__ = True


@contextmanager
def world_on(mpi_comm: MPI.Intracomm, watchers: Sequence[Watcher] = ()) -> Iterator[Communicator]:
    """Make the processes of `mpi_comm`, which all enter, the world that `init()` gives.

    It has MPI contexts of its own, so nothing sent in it can reach a later world. A rank that
    leaves has returned or failed, as the others then hear, and it waits until all have left.
    """
    load()
    from collectives.mpi.backend import MpiBackend, Options
    from collectives.mpi.job import Job, live_jobs, serve_until

    job = Job(mpi_comm, tuple(range(mpi_comm.size)), DEFAULT_TIMEOUT)

    def create_backend(check: bool, ordered: bool, timeout: float | None) -> Backend:
        return MpiBackend(job.world, Options(check, ordered, timeout))

    try:
        with set_process_world(AmbientWorld("mpi", create_backend, watchers)):
            yield init()
        if leak := job.find_leak():
            raise leak
        job.end(None)
    except BaseException as error:
        job.end(error)
        raise
    finally:
        serve_until(lambda: job not in live_jobs)
