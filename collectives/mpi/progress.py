"""Keeps every started call moving, whichever one the program waits for."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

from mpi4py import MPI

from collectives.backend import Work
from collectives.call import Call
from collectives.diagnosis import Failed, Reason
from collectives.errors import MismatchError

if TYPE_CHECKING:
    from collectives.mpi.backend import Options
    from collectives.mpi.channel import Channel

__tracebackhide__ = True

Steps = Generator[list[MPI.Request], None, MismatchError | None]
"""The phases of a call. Each yields the requests to wait for; none, to be asked again later."""

LaneKey = tuple[str, int, int]
"""The kind ("send" or "recv"), the peer's world rank and the tag; or `COLLECTIVES`."""
COLLECTIVES: LaneKey = ("collective", -1, -1)

busy_lanes: dict[Lane, None] = {}

# MPI may still use the buffers of a call that has failed, so they can never be freed.
_abandoned: list[Operation] = []


class Operation(Work[Any]):
    """This rank's side of one call."""

    __slots__ = (
        *("call", "channel", "first_polled", "is_done", "is_matched", "lane", "options"),
        *("reason", "requests", "steps", "turn"),
    )
    steps: Steps

    def __init__(self, channel: Channel, lane: Lane, call: Call, options: Options) -> None:
        self.channel = channel
        self.lane = lane
        self.call = call
        self.options = options
        self.turn = lane.posted
        self.requests: list[MPI.Request] = []
        self.is_matched = not options.check
        """Every rank is known to have made the call, or nobody looks."""
        self.is_done = False
        self.reason: Reason | None = None
        self.first_polled: float | None = None

    def wait(self) -> None:
        self.channel.job.wait_for(self)

    def done(self) -> bool:
        return self.channel.job.poll(self)


class Lane:
    """Calls that match in the order posted.

    Only the first is ever in MPI's hands, so the phases of two calls cannot interleave
    differently on two ranks.
    """

    __slots__ = ("key", "limit", "posted", "queue", "settled")

    def __init__(self, key: LaneKey) -> None:
        self.key = key
        self.queue: list[Operation] = []
        self.posted = 0
        self.settled = 0
        """How many calls need nothing more of this rank."""
        self.limit: tuple[int, Reason] | None = None
        """The first turn that can never complete, and why."""

    def push(self, operation: Operation) -> None:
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
                operation.requests = next(operation.steps)
            except StopIteration as end:
                del queue[0]
                self.settled += 1
                operation.is_done, operation.reason = True, end.value
                if end.value is not None and self.key is COLLECTIVES:
                    self.fail_from(self.settled, end.value)  # the ranks may now be out of step
            except BaseException as error:  # from MPI or a signal: these steps cannot resume
                operation.channel.leave(Failed.of(operation.channel.job.rank, error))
                raise
            else:
                if not operation.requests:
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
