"""A handle on one communicator: turns each call into the phases that carry it out."""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

from collectives.arrays import Array
from collectives.backend import Backend, Work
from collectives.call import Call
from collectives.errors import CollectiveError, UnsupportedError
from collectives.mpi import notes
from collectives.mpi.channel import Channel
from collectives.mpi.checking import checked_message, explain_collective, finish_from_headers
from collectives.mpi.moves import Phases, move, move_message
from collectives.mpi.progress import Operation, Steps
from collectives.mpi.unordered import mpi_can_reduce, reduce_unordered

__tracebackhide__ = True


class Options(NamedTuple):
    check: bool
    ordered: bool
    timeout: float | None


class MpiBackend(Backend):
    name = "mpi"

    def __init__(self, channel: Channel, options: Options, *, owns_channel: bool = False) -> None:
        """Handles on a job's world share its channel; a group's channel ends with its handle."""
        self.channel = channel
        self.rank = channel.rank
        self.world_ranks = channel.world_ranks
        self.checks_buffers = options.check
        self._job = channel.job
        self._options = options
        self._owns_channel = owns_channel

    def start(self, call: Call, data: Array | None, out: Array | None) -> Work[Any]:
        operation = self._post(call, data, out)
        self._job.unwaited[operation] = None
        return operation

    def run(self, call: Call, data: Array | None, out: Array | None) -> None:
        self._job.wait_for(self._post(call, data, out))

    def refuse(self, call: Call) -> None:
        job = self._job
        is_usable = self.channel.reason is None and job.watchdog.ending is None
        if is_usable and threading.get_ident() == job.thread:
            self._post(call, None, None)

    def _name_job(self) -> str:
        return self._job.name

    def subgroup(self, call: Call) -> Backend:
        assert call.members is not None
        job, parent = self._job, self.channel
        self._require_usable()
        job.serve()
        job.sweep()
        members = tuple(parent.world_ranks[rank] for rank in call.members)
        channel = job.open_channel(parent.name_child(members), members)
        handle = MpiBackend(channel, self._options, owns_channel=True)
        # The first call on the new channel, so it works even if the parent is broken.
        operation = Operation(
            channel, channel.collectives, call, self._options._replace(check=True)
        )
        operation.steps = _form(channel)
        job.last_call = call
        channel.collectives.push(operation)
        try:
            job.wait_for(operation)
        except CollectiveError:
            if channel.reason is not None:
                parent.leave(channel.reason)
            raise
        return handle

    def close(self) -> None:
        if self._release() and threading.get_ident() == self._job.thread:
            self._job.sweep()

    def __del__(self) -> None:
        self._release()  # this can run anywhere, so the freeing waits for the next sweep

    def _release(self) -> bool:
        if not self._owns_channel or self.channel.is_released:
            return False
        self.channel.is_released = True
        self._job.released.append(self.channel)
        return True

    def _require_usable(self) -> None:
        self._job.require_own_thread()
        if self._job.watchdog.ending is not None or self.channel.is_released:
            raise UnsupportedError(
                f"this communicator belongs to rank {self._job.rank}, which has ended or closed "
                "it; use a communicator only inside the function that was given it"
            )

    def _post(self, call: Call, data: Any, out: Any) -> Operation:
        channel, options = self.channel, self._options
        self._require_usable()
        if channel.reason is not None:
            raise self._job.error_for(channel.reason, call)
        self._job.last_call = call
        peer = call.src if call.dst is None else call.dst
        if peer is None:
            operation = Operation(channel, channel.collectives, call, options)
            channel.numbered += not call._follows
            operation.steps = _collective(operation, channel.numbered, data, out)
        else:
            lane = channel.lane((call.kind, channel.world_ranks[peer], call.tag))
            operation = Operation(channel, lane, call, options)
            operation.steps = _message(operation, out if data is None else data)
        operation.lane.push(operation)
        if channel.refusals:
            channel.check_refusals()
        return operation


def _collective(operation: Operation, number: int, data: Any, out: Any) -> Steps:
    channel, call, options = operation.channel, operation.call, operation.options
    comm, headers = channel.comm, channel.headers
    if options.check:
        recipe = headers.fill(call, options.ordered, data)
        yield [comm.Iallgather(headers.own, headers.table)]
        operation.is_matched = True
        if not headers.agree(recipe):
            is_world = channel is channel.job.world
            return (yield from explain_collective(comm, call, options.ordered, number, is_world))
        if recipe.own is not None or call.dtype is None:
            finish_from_headers(recipe, out)
            return None
    elif call._refusal is not None:
        yield from _refuse_unchecked(channel, operation)
        return None
    if not options.ordered and mpi_can_reduce(call, data):
        yield from reduce_unordered(comm, call, data, out)
    else:
        yield from move(comm, call, data, out)
    return None


def _refuse_unchecked(channel: Channel, operation: Operation) -> Phases:
    """Hold this rank's later calls until all have refused. One that has not will leave."""
    refusals = channel.refusals.setdefault(operation.turn, {})
    refusals[channel.job.rank] = operation.call
    channel.job.tell(notes.Refused(channel.name, operation.turn, operation.call), *channel.others)
    while len(refusals) < len(channel.world_ranks):
        yield []
    del channel.refusals[operation.turn]


def _message(operation: Operation, array: Array) -> Steps:
    comm = operation.channel.comm
    if operation.options.check:
        return (yield from checked_message(comm, operation, array))
    yield from move_message(comm, operation.call, array)
    return None


def _form(channel: Channel) -> Steps:
    """MPI's `Create_group` blocks and cannot be given up, so the members shake hands first."""
    job, first = channel.job, channel.world_ranks[0]
    if job.rank == first:
        while len(channel.arrivals) < len(channel.world_ranks) - 1:
            yield []
        job.tell(notes.AllArrived(channel.name), *channel.others)
        job.connect(channel)
    else:
        job.tell(notes.Arrived(channel.name), first)
        while not channel.comm:
            yield []
    return None
