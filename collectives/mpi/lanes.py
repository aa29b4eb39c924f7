"""Keeps every started call moving, whichever one the program waits for.

A lane is a queue of calls that match in the order posted: a communicator's collectives, or its
sends or its receives for one peer and tag. A call has several phases, and MPI matches requests by
their order too. If two calls of a lane ran at once, their phases could interleave differently on
two ranks, and one call's data would land in the other's buffer. So only the first call of a lane
has requests in MPI.

Lanes are independent, and every wait advances them all. Otherwise a rank that waits on one
communicator would stall a call on another that its peer is waiting for.

Each lane counts the calls posted and completed. Comparing those counts between ranks is how the
deadlock check tells whether a call has been made, and how a rank knows which calls a failed peer
still took part in.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from mpi4py import MPI

from collectives._diagnostics.deadlock import Reason
from collectives.call import Call
from collectives.errors import MismatchError
from collectives.mpi.progress import POLLS_BETWEEN_YIELDS

__tracebackhide__ = True

Phases = Iterator[Sequence[MPI.Request]]
"""A call, carried out as it is iterated. Each phase yields the requests to wait for; or none, to
be asked again later. It raises `MismatchError` if the ranks' calls differ."""

MakePhases = Callable[[int, Any, Any], Phases]
"""Takes a call's number, as errors count it, and its `data` and `out`."""

LaneKey = tuple[str, int, int]
"""The kind ("send" or "recv"), the peer's world rank and the tag; or `COLLECTIVES`."""
COLLECTIVES: LaneKey = ("collective", -1, -1)

busy_lanes: dict[Lane, None] = {}

# MPI may still use the buffers of a call that has failed, so they can never be freed.
_abandoned: list[LaneCall] = []


@dataclass(frozen=True, slots=True)
class HandleOptions:
    check: bool
    ordered: bool
    timeout: float | None


class LaneCall:
    """This rank's side of one call. `Lane.add` fills it in, which is quicker than an `__init__`."""

    lane: Lane
    call: Call
    options: HandleOptions
    phases: Phases
    position: int
    """How many calls came before it in its lane."""
    requests: Sequence[MPI.Request]
    """Those of the current phase."""
    is_done: bool
    reason: Reason | None
    """Why the call has failed."""
    first_polled: float | None = None
    behind: LaneCall | None = None
    """A call of another lane that must complete before this one starts."""
    peer_received: int | None = None

    def queue_behind(self, earlier: LaneCall) -> None:
        self.behind, self.phases = earlier, chain(self._wait_behind(), self.phases)

    def _wait_behind(self) -> Phases:
        while self.behind is not None and not self.behind.is_done:
            yield []
        self.behind = None

    @property
    def is_held(self) -> bool:
        return self.behind is not None and not self.behind.is_done

    @property
    def blocker(self) -> LaneCall:
        """The call that must complete first for this one to."""
        first = self.lane.queue[0]
        while first.behind is not None and first.is_held:
            first = first.behind.lane.queue[0]
        return first

    @property
    def is_matched(self) -> bool:
        """Whether every rank is known to have made the call. Unchecked calls count as matched."""
        return self.lane.matched > self.position or not self.options.check


class Lane:
    """Calls that match in the order posted. Only the first has requests in MPI."""

    __slots__ = ("key", "limit", "matched", "on_error", "posted", "queue", "settled")

    def __init__(self, key: LaneKey, on_error: Callable[[BaseException], None]) -> None:
        self.key = key
        self.on_error = on_error
        self.queue: list[LaneCall] = []
        self.posted = 0
        self.matched = 0
        """How many calls are known to have been made by every rank that they need."""
        self.settled = 0
        """How many calls need nothing more of this rank."""
        self.limit: tuple[int, Reason] | None = None
        """The first position that can never complete, and why."""

    @property
    def started(self) -> int:
        """How many calls have been posted, up to the first that waits behind another lane."""
        return self.posted if (held := self.first_held) is None else held.position

    @property
    def first_held(self) -> LaneCall | None:
        return next((operation for operation in self.queue if operation.is_held), None)

    def add(self, call: Call, options: HandleOptions, phases: Phases) -> LaneCall:
        """Queue a call. It starts when the lane is next advanced."""
        operation = LaneCall()
        operation.lane = self
        operation.call = call
        operation.options = options
        operation.phases = phases
        operation.position = self.posted
        operation.requests = ()
        operation.is_done = False
        operation.reason = None
        self.posted += 1
        if self.limit is not None and operation.position >= self.limit[0]:
            operation.is_done, operation.reason = True, self.limit[1]
        else:
            busy_lanes[self] = None
            self.queue.append(operation)
        return operation

    def advance(self, polls: int = 0) -> None:
        """Run the queued calls until one must wait, after testing it `polls` more times."""
        queue = self.queue
        while queue:
            operation = queue[0]
            if operation.requests and not self._has_completed(operation.requests):
                return
            try:
                for requests in operation.phases:
                    operation.requests = requests
                    if not requests:
                        return
                    for request in requests:  # one by one, as Testall costs several times as much
                        while not request.Test():
                            if not polls:
                                return
                            polls -= 1
                            if not polls % POLLS_BETWEEN_YIELDS:
                                os.sched_yield()
            except MismatchError as mismatch:
                operation.reason = mismatch
            except BaseException as error:  # from MPI or a signal: these phases cannot resume
                self.on_error(error)
                raise
            del queue[0]
            self.settled += 1
            operation.is_done = True
            if operation.reason is not None and self.key is COLLECTIVES:
                self.fail_from(self.settled, operation.reason)  # the ranks may be out of step
        busy_lanes.pop(self, None)

    def _has_completed(self, requests: Sequence[MPI.Request]) -> bool:
        try:
            return MPI.Request.Testall(requests)
        except MPI.Exception as error:
            self.on_error(error)
            raise

    def fail_from(self, position: int, reason: Reason) -> None:
        if self.limit is None or position < self.limit[0]:
            self.limit = position, reason
        while self.queue and self.queue[-1].position >= position:
            operation = self.queue.pop()
            operation.is_done, operation.reason = True, reason
            if operation.requests:
                _abandoned.append(operation)
        if not self.queue:
            busy_lanes.pop(self, None)


def advance_all() -> bool:
    """Advance every lane. True if any has moved, or has a call that all its ranks have made."""
    is_moving = False
    for lane in tuple(busy_lanes):
        settled = lane.settled
        lane.advance()
        is_moving |= max(lane.matched, lane.settled) > settled
    return is_moving


def counterpart(lane: LaneKey, rank: int) -> LaneKey:
    """The peer's lane that matches a lane of world rank `rank`."""
    if lane == COLLECTIVES:
        return lane
    return "recv" if lane[0] == "send" else "send", rank, lane[2]
