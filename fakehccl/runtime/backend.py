"""The fake backend: one emulated rank's end of a communicator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from collectives._calls.arrays import Array
from collectives._calls.store import Store, describe_wait
from collectives._diagnostics.callsite import Site, call_site
from collectives.backend import Backend, Work
from collectives.call import Call
from collectives.errors import CollectiveError
from fakehccl.runtime.matching import Channel
from fakehccl.runtime.rank import Rank
from fakehccl.runtime.world import World

__tracebackhide__ = True

NAME = "fakehccl"


class FakeBackend(Backend):
    name = NAME

    def __init__(self, world: World, channel: Channel, rank: int) -> None:
        self._world = world
        self._owner = world.ranks[channel.world_ranks[rank]]
        self._channel = channel
        self.rank = rank
        self.world_ranks = channel.world_ranks

    def start(self, call: Call, data: Array | None, out: Array | None) -> Work[Any]:
        return self._owner.post(self._channel, self.rank, call, data, out, False)

    def run(self, call: Call, data: Array | None, out: Array | None) -> None:
        self._owner.post(self._channel, self.rank, call, data, out, True)

    def refuse(self, call: Call) -> None:
        self._owner.refuse(self._channel, self.rank, call)

    def ask_mpi(self, method: str, *arguments: Any) -> Any:
        return self._world.ask_mpi(self._owner.index, method, *arguments)

    def fail(self, error: BaseException) -> None:
        """Fail this rank, even if its program catches `error`."""
        self._owner.fail(error)

    def _name_job(self) -> str:
        return self._world.name

    def _store(self) -> WorldStore:
        return WorldStore(self._world, self._owner)

    def split(self, call: Call, color: int | None, key: int) -> FakeBackend | None:
        # One rank sorts for all. The default way gathers to each, which is quadratic here.
        placed = self._owner.post(self._channel, self.rank, call, (color, key), None, True).out
        return None if placed is None else FakeBackend(self._world, *placed)

    def subgroup(self, call: Call) -> FakeBackend:
        assert call.members is not None
        owner, parent, members = self._owner, self._channel, call.members
        channel = parent.forming.get(members)
        if channel is None or channel.has_met:
            channel = Channel(tuple(parent.world_ranks[rank] for rank in members))
            parent.forming[members] = channel
            for rank, index in enumerate(channel.world_ranks):
                self._world.ranks[index].join(channel, rank)
        rank = members.index(self.rank)
        channel.made_at[rank] = call.site
        try:
            # The first call on the new channel, so it works even if the parent is broken.
            owner.post(channel, rank, call, None, None, True)
        except CollectiveError:
            if rank in channel.gone:
                owner.leave(parent, self.rank, channel.gone[rank])
            raise
        finally:
            if channel.has_met and parent.forming.get(members) is channel:
                del parent.forming[members]
        return FakeBackend(self._world, channel, rank)


class WorldStore(Store):
    def __init__(self, world: World, owner: Rank) -> None:
        self._table, self._owner, self._waits = world.table, owner, world.waits

    def ask(self, operation: str, *arguments: Any) -> Any:
        if operation in ("has", "keys") or (operation == "add" and not arguments[1]):
            self._owner.pause()  # this may be a loop that polls for what a peer will set
        self._order(operation, arguments[0])
        return self._table.apply(operation, *arguments)

    def wait(self, keys: Sequence[str], site: Site | None = None) -> None:
        self._owner.wait_until(
            lambda: self._table.has(keys), describe_wait(keys), site or call_site()
        )
        self._order("has", keys)

    def _order(self, operation: str, keys: str | Sequence[str]) -> None:
        if self._waits.clocks is not None:
            self._waits.clocks.use_store(self._owner.index, operation, keys)
