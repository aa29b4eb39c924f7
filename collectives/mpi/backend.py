"""A handle on one communicator: turns each call into the phases that carry it out."""

from __future__ import annotations

import os
import threading
from typing import Any, NamedTuple

from mpi4py import MPI

from collectives._calls.arrays import Array
from collectives._diagnostics.deadlock import Failed
from collectives.backend import Backend, Work
from collectives.call import POINT_TO_POINT, Call
from collectives.errors import CollectiveError, MismatchError, UnsupportedError
from collectives.mpi.algorithms import move, move_message, mpi_can_reduce, reduce_unordered
from collectives.mpi.channel import MpiChannel
from collectives.mpi.headers import checked_message, explain_collective, finish_from_headers
from collectives.mpi.lanes import POLLS_BEFORE_YIELDING, QUICK_POLLS, LaneCall, Phases, busy_lanes
from collectives.mpi.monitor import messages

__tracebackhide__ = True


class HandleOptions(NamedTuple):
    check: bool
    ordered: bool
    timeout: float | None


class MpiBackend(Backend):
    name = "mpi"

    def __init__(
        self, channel: MpiChannel, options: HandleOptions, *, owns_channel: bool = False
    ) -> None:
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
        channel, job = self.channel, self._job
        lane = channel.collectives
        if busy_lanes or lane.limit or channel.refusals or call.kind in POINT_TO_POINT:
            job.wait_for(self._post(call, data, out))
            return
        # Nothing else is under way, so the call needs no place in a queue unless it must wait.
        self._require_usable()
        job.last_call, job.polling_since = call, None
        channel.numbered += not call._follows
        phases = _collective(channel, self._options, call, channel.numbered, data, out)
        try:
            pending = _hurry(phases)
        except MismatchError as mismatch:
            lane.posted = lane.settled = lane.posted + 1
            channel.leave(mismatch)
            raise job.error_for(mismatch, call) from None
        except BaseException as error:
            channel.leave(Failed.of(job.rank, error))
            raise
        if pending is None:
            lane.posted = lane.settled = lane.posted + 1
            return
        operation = LaneCall(channel, lane, call, self._options, phases)
        operation.requests = pending
        lane.push(operation)
        job.wait_for(operation)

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
        options = self._options._replace(check=True)
        operation = LaneCall(channel, channel.collectives, call, options, _form(channel))
        job.last_call, job.polling_since = call, None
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

    def _post(self, call: Call, data: Any, out: Any) -> LaneCall:
        channel = self.channel
        self._require_usable()
        if channel.reason is not None:
            raise self._job.error_for(channel.reason, call)
        self._job.last_call, self._job.polling_since = call, None
        peer = call.src if call.dst is None else call.dst
        if peer is None:
            lane = channel.collectives
            channel.numbered += not call._follows
            phases = _collective(channel, self._options, call, channel.numbered, data, out)
        else:
            lane = channel.lane((call.kind, channel.world_ranks[peer], call.tag))
            array = out if data is None else data
            if self._options.check:
                phases = checked_message(channel.comm, lane, call, array)
            else:
                phases = move_message(channel.comm, call, array)
        operation = LaneCall(channel, lane, call, self._options, phases)
        lane.push(operation)
        if channel.refusals:
            channel.check_refusals()
        return operation


def _hurry(phases: Phases) -> list[MPI.Request] | None:
    """Go through phases while each completes promptly. Gives the requests of one that does not."""
    for requests in phases:
        polls = 0
        for request in requests:  # one by one, as Testall costs several times as much
            while not request.Test():
                polls += 1
                if polls > QUICK_POLLS:
                    return requests
                if polls > POLLS_BEFORE_YIELDING:
                    os.sched_yield()
    return None


def _collective(
    channel: MpiChannel, options: HandleOptions, call: Call, number: int, data: Any, out: Any
) -> Phases:
    comm = channel.comm
    if options.check:
        headers, lane = channel.headers, channel.collectives
        recipe = headers.fill(call, options.ordered, data)
        yield [comm.Iallgather(headers.own, headers.table)]
        lane.matched = lane.settled + 1
        if not headers.agree(recipe):
            is_world = channel is channel.job.world
            yield from explain_collective(comm, call, options.ordered, number, is_world)
        if recipe.own is not None or call.dtype is None:
            finish_from_headers(recipe, out)
            return
    elif call._refusal is not None:
        yield from _refuse_unchecked(channel, call)
        return
    if not options.ordered and mpi_can_reduce(call, data):
        yield from reduce_unordered(comm, call, data, out)
    else:
        yield from move(comm, call, data, out)


def _refuse_unchecked(channel: MpiChannel, call: Call) -> Phases:
    """Hold this rank's later calls until all have refused. One that has not will leave."""
    turn = channel.collectives.settled
    refusals = channel.refusals.setdefault(turn, {})
    refusals[channel.job.rank] = call
    channel.job.tell(messages.Refused(channel.name, turn, call), *channel.others)
    while len(refusals) < len(channel.world_ranks):
        yield []
    del channel.refusals[turn]


def _form(channel: MpiChannel) -> Phases:
    """MPI's `Create_group` blocks and cannot be given up, so the members shake hands first."""
    job, first = channel.job, channel.world_ranks[0]
    if job.rank == first:
        while len(channel.arrivals) < len(channel.world_ranks) - 1:
            yield []
        job.tell(messages.AllArrived(channel.name), *channel.others)
        job.connect(channel)
    else:
        job.tell(messages.Arrived(channel.name), first)
        while not channel.comm:
            yield []
