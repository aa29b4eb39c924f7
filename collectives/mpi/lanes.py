"""Keeps every started call moving, whichever one the program waits for."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from mpi4py import MPI

from collectives._diagnostics.deadlock import Failed, Reason
from collectives.backend import Work
from collectives.call import Call
from collectives.errors import MismatchError

if TYPE_CHECKING:
    from collectives.mpi.backend import HandleOptions
    from collectives.mpi.channel import MpiChannel

__tracebackhide__ = True

Phases = Iterator[list[MPI.Request]]
"""A call, carried out as it is iterated. Each phase yields the requests to wait for; or none, to
be asked again later. It raises `MismatchError` if the ranks' calls differ."""

LaneKey = tuple[str, int, int]
"""The kind ("send" or "recv"), the peer's world rank and the tag; or `COLLECTIVES`."""
COLLECTIVES: LaneKey = ("collective", -1, -1)

busy_lanes: dict[Lane, None] = {}

# MPI may still use the buffers of a call that has failed, so they can never be freed.
_abandoned: list[LaneCall] = []


class LaneCall(Work[Any]):
    """This rank's side of one call."""

    __slots__ = (
        *("call", "channel", "first_polled", "is_done", "lane", "options"),
        *("reason", "phases", "requests", "turn"),
    )

    def __init__(
        self, channel: MpiChannel, lane: Lane, call: Call, options: HandleOptions, phases: Phases
    ) -> None:
        self.channel = channel
        self.lane = lane
        self.call = call
        self.options = options
        self.phases = phases
        self.turn = lane.posted
        self.requests: list[MPI.Request] = []
        self.is_done = False
        self.reason: Reason | None = None
        self.first_polled: float | None = None

    @property
    def is_matched(self) -> bool:
        """Whether every rank is known to have made the call, or nobody looks."""
        return self.lane.matched > self.turn or not self.options.check

    def wait(self) -> None:
        self.channel.job.wait_for(self)

    def done(self) -> bool:
        return self.channel.job.poll(self)


class Lane:
    """Calls that match in the order posted.

    Only the first is ever in MPI's hands, so the phases of two calls cannot interleave
    differently on two ranks.
    """

    __slots__ = ("key", "limit", "matched", "posted", "queue", "settled")

    def __init__(self, key: LaneKey) -> None:
        self.key = key
        self.queue: list[LaneCall] = []
        self.posted = 0
        self.matched = 0
        """How many calls are known to have been made by every rank that they need."""
        self.settled = 0
        """How many calls need nothing more of this rank."""
        self.limit: tuple[int, Reason] | None = None
        """The first turn that can never complete, and why."""

    def push(self, operation: LaneCall) -> None:
        self.posted += 1
        if self.limit is not None and operation.turn >= self.limit[0]:
            operation.is_done, operation.reason = True, self.limit[1]
            return
        self.queue.append(operation)
        if len(self.queue) == 1:
            busy_lanes[self] = None
            self.advance()

    def advance(self) -> None:
        queue = self.queue
        while queue:
            operation = queue[0]
            if operation.requests and not MPI.Request.Testall(operation.requests):
                return
            try:
                requests = next(operation.phases, None)
            except MismatchError as mismatch:
                requests, operation.reason = None, mismatch
            except BaseException as error:  # from MPI or a signal: these phases cannot resume
                operation.channel.leave(Failed.of(operation.channel.job.rank, error))
                raise
            if requests is None:
                del queue[0]
                self.settled += 1
                operation.is_done = True
                if operation.reason is not None and self.key is COLLECTIVES:
                    self.fail_from(self.settled, operation.reason)  # the ranks may be out of step
            else:
                operation.requests = requests
                if not requests:
                    return
        busy_lanes.pop(self, None)

    def fail_from(self, turn: int, reason: Reason) -> None:
        if self.limit is None or turn < self.limit[0]:
            self.limit = turn, reason
        while self.queue and self.queue[-1].turn >= turn:
            operation = self.queue.pop()
            operation.is_done, operation.reason = True, reason
            if operation.requests:
                _abandoned.append(operation)
        if not self.queue:
            busy_lanes.pop(self, None)


def advance_all() -> None:
    for lane in tuple(busy_lanes):
        lane.advance()


# Enough to see a quick call through, before the dearer loop that also reads the job's notes.
QUICK_POLLS = 50
# After so many, this core may be what a peer is waiting for.
POLLS_BEFORE_YIELDING = 10
_SECONDS_BEFORE_SLEEPING = 0.01
_LONGEST_SLEEP = 0.005


def pause(waited: float, *, is_moving_data: bool = False) -> None:
    """Give up the core: only for a moment while data moves, since MPI moves it when polled."""
    if is_moving_data or waited < _SECONDS_BEFORE_SLEEPING:
        os.sched_yield()
    else:
        time.sleep(min(waited / 50, _LONGEST_SLEEP))
