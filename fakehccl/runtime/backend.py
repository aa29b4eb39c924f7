"""The fake backend: one emulated rank's end of a communicator."""

from __future__ import annotations

import os
from typing import Any

from collectives._calls.arrays import Array
from collectives.backend import Backend, Work
from collectives.call import Call
from collectives.errors import CollectiveError
from fakehccl.runtime.matching import Channel
from fakehccl.runtime.rank import Rank

__tracebackhide__ = True

NAME = "fakehccl"


class FakeBackend(Backend):
    name = NAME

    def __init__(self, owner: Rank, channel: Channel, rank: int) -> None:
        self._owner = owner
        self._channel = channel
        self.rank = rank
        self.world_ranks = channel.world_ranks

    def start(self, call: Call, data: Array | None, out: Array | None) -> Work[Any]:
        return self._owner.start(self._channel, self.rank, call, data, out)

    def run(self, call: Call, data: Array | None, out: Array | None) -> None:
        self._owner.run(self._channel, self.rank, call, data, out)

    def refuse(self, call: Call) -> None:
        self._owner.refuse(self._channel, self.rank, call)

    def _name_job(self) -> str:
        return str(self._owner.world.shared.setdefault(FakeBackend, os.urandom(8).hex()))

    def split(self, call: Call, color: int | None, key: int) -> Backend | None:
        # One rank sorts for all. The default way gathers to each, which is quadratic here.
        placed = self._owner.run(self._channel, self.rank, call, (color, key), None).out
        return None if placed is None else FakeBackend(self._owner, *placed)

    def subgroup(self, call: Call) -> Backend:
        assert call.members is not None
        owner, parent, members = self._owner, self._channel, call.members
        channel = parent.forming.get(members)
        if channel is None or channel.has_met:
            channel = Channel(tuple(parent.world_ranks[rank] for rank in members))
            parent.forming[members] = channel
            for rank, index in enumerate(channel.world_ranks):
                owner.world.ranks[index].join(channel, rank)
        rank = members.index(self.rank)
        try:
            # The first call on the new channel, so it works even if the parent is broken.
            owner.run(channel, rank, call, None, None)
        except CollectiveError:
            if rank in channel.gone:
                owner.leave(parent, self.rank, channel.gone[rank])
            raise
        finally:
            if channel.has_met and parent.forming.get(members) is channel:
                del parent.forming[members]
        return FakeBackend(owner, channel, rank)
