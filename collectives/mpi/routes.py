"""Chooses the lane and the phases of a call, once for a call that is repeated."""

from __future__ import annotations

from typing import Any

from collectives._calls.arrays import Array
from collectives.call import Call
from collectives.mpi.algorithms import choose_algorithm, move_message
from collectives.mpi.channel import MpiChannel
from collectives.mpi.headers import checked_message
from collectives.mpi.lanes import HandleOptions, MakePhases, Phases
from collectives.mpi.monitor import messages

__tracebackhide__ = True


class CallRoute:
    """How this rank carries out one `Call`. `phases` gives the phases of each repeat.

    Handles with the same `check` and `ordered` share it, so it may depend on no other option. Nor
    may it refer to a handle, which releases its group when it is deleted, or keep an array.
    """

    __slots__ = ("call", "count", "is_collective", "is_queued", "lane", "phases")

    def __init__(
        self, channel: MpiChannel, options: HandleOptions, call: Call, data: Array | None
    ) -> None:
        self.call = call
        peer = call.src if call.dst is None else call.dst
        self.is_collective = peer is None
        self.count = int(peer is None and not call._follows)
        """What the call adds to the number by which errors name collectives."""
        self.is_queued = bool(call._launch.device_queue) if peer is None else call._is_queued
        """Whether it may have to wait behind a call of another lane."""
        if peer is None:
            self.lane = channel.collectives
            self.phases = _collective(channel, options, call, data)
        else:
            self.lane = channel.lane((call.kind, channel.world_ranks[peer], call.tag))
            self.phases = self._message(channel, options)

    def _message(self, channel: MpiChannel, options: HandleOptions) -> MakePhases:
        comm, lane, call = channel.comm, self.lane, self.call

        def phases(number: int, data: Any, out: Any) -> Phases:
            array = out if data is None else data
            if options.check:
                return checked_message(comm, lane, call, array)
            return move_message(comm, call, array)

        return phases


def _collective(
    channel: MpiChannel, options: HandleOptions, call: Call, data: Array | None
) -> MakePhases:
    # A small all-reduce is quickest inside the headers, even if they are not compared.
    if options.check or (call.kind == "all_reduce" and channel.headers.can_carry(data)):
        return channel.headers.prepare(channel.comm, call, options, data is not None)
    if call._refusal is not None:
        return lambda number, data, out: _refuse_unchecked(channel, call)
    move = choose_algorithm(channel.comm, channel.rank, call, options.ordered)
    return lambda number, data, out: move(data, out)


def _refuse_unchecked(channel: MpiChannel, call: Call) -> Phases:
    """Hold this rank's later calls until all have refused. One that has not will leave."""
    position = channel.collectives.settled
    refusals = channel.refusals.setdefault(position, {})
    refusals[channel.mailbox.rank] = call
    channel.mailbox.send(messages.Refused(channel.name, position, call), *channel.others)
    while len(refusals) < len(channel.world_ranks):
        yield []
    del channel.refusals[position]
