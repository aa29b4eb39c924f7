"""Gives a test that is marked `mpi` its own world for `collectives.init()`, as `--with-mpi` does.

An error breaks a communicator for good, and must not fail the tests that follow. The new world is
a group of all the ranks, since a group can be made even from a broken parent.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from collectives import Communicator, init
from collectives._calls import access
from collectives._diagnostics.deadlock import Failed, leak_error
from collectives.registry import current_world, set_process_world
from fakehccl.adapters.mpi4py import session
from fakehccl.adapters.mpi4py.comms.state import CommState
from fakehccl.hccl import state
from fakehccl.runtime.matching import Channel
from fakehccl.runtime.mpi.service import MpiService

__tracebackhide__ = True


@contextmanager
def new_world(owner: session.Session) -> Iterator[None]:
    """Every rank must enter."""
    owner.ask("extend", _prepare_channel)
    parent = Communicator(access.open_backend(init(), "init"))  # without a chip's limits on groups
    group = parent.group(owner.members)
    backend = access.open_backend(group, "init")
    # `to_mpi4py` numbers its results, which would differ if only some ranks called it in a test.
    vars(backend)["_mpi4py_comm"] = CommState(owner, "a test's world", owner.members)
    world = state.place_emulated(backend, state.current().cluster)
    session.share(owner, world)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, "outer_world", current_world())
        with set_process_world(world):
            yield
    owner.ask("extend", _check_for_leaks)


def _prepare_channel(service: MpiService, rank: int) -> None:
    """Runs beside the service. `group` finds this channel, which errors call the world."""
    parent = service.ranks[rank]._world
    members = parent.world_ranks
    if members not in parent.forming or parent.forming[members].has_met:
        channel = parent.forming[members] = Channel(members, is_world=True)
        for member in service.ranks:
            member.join(channel, member.index)


def _check_for_leaks(service: MpiService, rank: int) -> None:
    """Runs beside the service. Raises for the calls on the test's world that were not waited on."""
    member = service.ranks[rank]
    posts = [post for post in member._unwaited if post.channel.is_world]
    if leaked := [post for post in posts if post.channel is not member._world]:
        error = leak_error(rank, [post.call for post in leaked])
        for channel in dict.fromkeys(post.channel for post in leaked):
            member.leave(channel, rank, Failed.of(rank, error))
        raise error
