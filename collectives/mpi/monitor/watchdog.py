"""Turns a wait that cannot end into an error."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from collectives._diagnostics.deadlock import Elsewhere, Failed, Returned
from collectives.mpi.lanes import LaneCall
from collectives.mpi.monitor import messages
from collectives.mpi.monitor.deadlock import Awaited, RankStatus, find_deadlock, timeout_error

if TYPE_CHECKING:
    from collectives.mpi.job import RankJob

_SECONDS_BEFORE_REPORTING = 0.2
_SECONDS_FOR_ROLL_CALL = 1.0


class Watchdog:
    """Reports where this rank waits to the job's first rank, which gives the verdict."""

    def __init__(self, job: RankJob) -> None:
        self._job = job
        self._judge = job.world_ranks[0]
        self.ending: Returned | Failed | None = None
        self._awaited: LaneCall | None = None
        self._reported: LaneCall | None = None
        self._roll_call_ends: float | None = None
        self._present: dict[int, RankStatus] = {}
        self._reports: dict[int, RankStatus] = {}

    def watch(self, operation: LaneCall, waited: float, *, is_blocked: bool) -> None:
        """Called again and again while `operation` is incomplete."""
        self._awaited = first = operation.lane.queue[0]
        is_due = is_blocked and waited > _SECONDS_BEFORE_REPORTING and not first.is_matched
        # A judge that never has to wait reads no notes, and they must not pile up.
        if is_due and self._reported is not first and self._job.has_been_heard():
            self._reported = first
            self._job.tell(messages.Status(self._report()), self._judge)
        timeout = operation.options.timeout
        if timeout is not None and waited > timeout:
            self._time_out(operation, timeout)

    def rest(self) -> None:
        """The wait is over."""
        if self._reported is not None:
            self._job.tell(messages.Status(None), self._judge)
        self._awaited = self._reported = self._roll_call_ends = None

    def end(self, ending: Returned | Failed) -> None:
        self.ending = ending
        self._job.tell(messages.Status(self._report()), self._judge)

    def hear(self, sender: int, deadlocks: int, note: object) -> None:
        """Handle a note, sent when `sender` had seen that many deadlocks."""
        job = self._job
        match note:
            case messages.Status(None):
                self._reports.pop(sender, None)
            case messages.Status(RankStatus() as report):
                if deadlocks == job.deadlocks or not isinstance(report.state, Awaited):
                    self._reports[sender] = report
                    self._look_for_deadlock()
            case messages.Verdict(error):
                job.deadlocks = deadlocks + 1
                if self._reported is not None and not self._reported.is_done:
                    self._reported.channel.leave(error)
            case messages.RollCall():
                job.tell(messages.Present(self._report()), sender)
            case messages.Present(report):
                self._present[sender] = report

    def _look_for_deadlock(self) -> None:
        job, reports = self._job, self._reports
        if len(reports) == len(job.world_ranks) and (error := find_deadlock(reports)):
            self._reports = {r: s for r, s in reports.items() if not isinstance(s.state, Awaited)}
            job.tell(messages.Verdict(error), *job.world_ranks[1:])
            self.hear(job.rank, job.deadlocks, messages.Verdict(error))

    def _time_out(self, operation: LaneCall, timeout: float) -> None:
        job, now = self._job, time.monotonic()
        if self._roll_call_ends is None:
            self._roll_call_ends = now + min(timeout, _SECONDS_FOR_ROLL_CALL)
            self._present = {job.rank: self._report()}
            job.tell(messages.RollCall(), *job.world.others)
        elif now > self._roll_call_ends or len(self._present) == len(job.world_ranks):
            error = timeout_error(job.rank, timeout, self._present, job.world_ranks)
            operation.channel.leave(error)
            operation.lane.fail_from(0, error)

    def _report(self) -> RankStatus:
        channels = self._job.channels.values()
        posted = {channel.name: channel.count_calls() for channel in channels}
        left = frozenset(channel.name for channel in channels if channel.reason is not None)
        return RankStatus(self.ending or self._describe_wait(), posted, left)

    def _describe_wait(self) -> Awaited | Elsewhere:
        if self._awaited is None:
            return Elsewhere("in a call that has just begun, or on another communicator")
        operation, channel = self._awaited, self._awaited.channel
        is_world = channel is self._job.world or operation.call.members is not None
        return Awaited(
            channel.name,
            operation.lane.key,
            operation.turn,
            operation.call,
            channel.world_ranks,
            is_world,
        )
