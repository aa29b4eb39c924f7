"""What the library's own layers and adapters may do with a `Communicator`, beyond its calls."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

from collectives._calls.arrays import Array
from collectives._calls.buffers import CallPlan, arrange
from collectives._calls.dispatch import timed
from collectives._calls.hooks import Watcher
from collectives._calls.plans import plan_call
from collectives._diagnostics.callsite import Site, site_of
from collectives.backend import Backend
from collectives.call import Launch
from collectives.communicator import Communicator

__tracebackhide__ = True


def is_closed(comm: Communicator) -> bool:
    return comm._dispatcher.is_closed


def is_dry(comm: Communicator) -> bool:
    """Whether the peers are absent, so that results are Placeholders."""
    return comm._dispatcher.backend._is_dry


def is_subgroup(comm: Communicator) -> bool:
    """Whether `comm` was made by `group` or `split`."""
    return comm._dispatcher.number != 0


def is_waived(comm: Communicator, check: str) -> bool:
    return check in comm._dispatcher.waived


def open_backend(comm: Communicator, caller: str) -> Backend:
    """The backend of `comm`. The error for a closed one names `caller`."""
    comm._dispatcher.require_open(caller)
    return comm._dispatcher.backend


def owned_groups(comm: Communicator) -> dict[bytes, Communicator | None]:
    """Where the library keeps the groups that it makes for its own use. They close with `comm`."""
    return comm._dispatcher.kept_groups


def set_purpose(comm: Communicator, purpose: str | Launch | None) -> None:
    """Label the following calls on `comm`, until this is called with None.

    The label is a change of layout, or how a framework launched the call. Ranks compare it along
    with the arguments, and errors show it.
    """
    comm._dispatcher.purpose = purpose


def checking_call(comm: Communicator, kind: str) -> AbstractContextManager[Site]:
    """Check a call's arguments in this block. If the block raises, it still counts as a call."""
    return comm._dispatcher.checking(kind)


def run_in_place(comm: Communicator, kind: str, x: Array, launch: Launch, *args: object) -> None:
    """A framework's call on a flat, contiguous array, which it would start and wait for at once.

    Watchers see a non-blocking call, as they do for the framework's other calls.
    """
    dispatcher = comm._dispatcher
    backend, site = dispatcher.backend, site_of(sys._getframe(1))
    if dispatcher.is_closed:
        dispatcher.require_open(kind)
    try:
        plan = plan_call(kind, backend, x, site, args, launch)
        event = dispatcher.announce(plan.call, is_blocking=False)
    except Exception as error:
        dispatcher.refuse(kind, site, error)
        raise
    with timed(event):
        dispatcher.run_step(arrange(plan, backend.rank, x, x), event)


def run_unnumbered(comm: Communicator, kind: str, x: Array, site: Site, *args: object) -> Any:
    """A collective that watchers do not see, and that errors do not count as a call."""
    dispatcher = comm._dispatcher
    plan = CallPlan(replace(dispatcher.plan(kind, x, site, args).call, _follows=True))
    return dispatcher.run_step(arrange(plan, comm.rank, x, None), None)


def run_on_behalf_of(comm: Communicator, caller: str, kind: str, x: object, *args: object) -> Any:
    """Like `run_unnumbered`, but errors show the collective as a call of the function `caller`."""
    dispatcher = comm._dispatcher
    with dispatcher.checking(caller) as site:
        whole = dispatcher.bare_call(caller, site)
    return dispatcher.run_part(whole, kind, x, args)


@contextmanager
def watching(comm: Communicator, watcher: Watcher) -> Iterator[None]:
    """Show `watcher` the calls on every communicator that shares the `init()` of `comm`."""
    comm._dispatcher.watchers.append(watcher)
    try:
        yield
    finally:
        comm._dispatcher.watchers.remove(watcher)
