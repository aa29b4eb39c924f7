"""What the processes of a job tell each other, beside the program's own calls."""

from typing import NamedTuple

from collectives._diagnostics.deadlock import Failed, Reason
from collectives.call import Call
from collectives.errors import DeadlockError
from collectives.mpi.lanes import LaneKey
from collectives.mpi.monitor.deadlock import Counts, RankStatus


class Left(NamedTuple):
    """To a communicator's members: calls that I have not settled will never complete."""

    channel: bytes
    reason: Reason
    settled: dict[LaneKey, int]


class Lost(NamedTuple):
    """To all: I have failed, and leave every communicator."""

    failure: Failed
    settled: Counts


class Refused(NamedTuple):
    """To a communicator's members, where no header will say it: I skip this turn."""

    channel: bytes
    turn: int
    call: Call


class Arrived(NamedTuple):
    """To the first member of a new group."""

    channel: bytes


class AllArrived(NamedTuple):
    """From the first member: it is now safe to block while MPI makes the group."""

    channel: bytes


class Status(NamedTuple):
    """To the job's first rank, which looks for deadlocks. None: I am running again."""

    report: RankStatus | None


class Verdict(NamedTuple):
    """From the job's first rank, to all."""

    error: DeadlockError


class RollCall(NamedTuple):
    """To all, from a rank whose timeout has passed."""


class Present(NamedTuple):
    """The answer to a roll call."""

    report: RankStatus
