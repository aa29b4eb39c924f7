"""What the library's own layers and adapters may do with a `Communicator`, beyond its calls."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

from collectives._calls.arrays import Array
from collectives._calls.buffers import Transfer
from collectives._calls.hooks import Watcher
from collectives._diagnostics.callsite import Site
from collectives.backend import Backend
from collectives.communicator import Communicator

__tracebackhide__ = True


def is_closed(comm: Communicator) -> bool:
    return comm._dispatcher.is_closed


def is_dry(comm: Communicator) -> bool:
    """Whether the peers are absent, so that results are Placeholders."""
    return comm._dispatcher.backend._is_dry


def is_waived(comm: Communicator, check: str) -> bool:
    return check in comm._dispatcher.waived


def open_backend(comm: Communicator, caller: str) -> Backend:
    """The backend of `comm`. The error for a closed one names `caller`."""
    comm._dispatcher.require_open(caller)
    return comm._dispatcher.backend


def checking_call(comm: Communicator, kind: str) -> AbstractContextManager[Site]:
    """Check a call's arguments in this block. If the block raises, it still counts as a call."""
    return comm._dispatcher.turn(kind)


def run_unnumbered(comm: Communicator, kind: str, x: Array, site: Site, *args: object) -> Any:
    """A collective that watchers do not see, and that errors do not count as a call."""
    dispatcher = comm._dispatcher
    step = replace(dispatcher.plan(kind, x, site, args), _follows=True)
    return dispatcher.run_step(Transfer(step, comm.rank, x, None), None)


@contextmanager
def watching(comm: Communicator, watcher: Watcher) -> Iterator[None]:
    """Show `watcher` the calls on every communicator that shares the `init()` of `comm`."""
    comm._dispatcher.watchers.append(watcher)
    try:
        yield
    finally:
        comm._dispatcher.watchers.remove(watcher)
