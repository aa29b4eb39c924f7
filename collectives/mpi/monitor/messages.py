"""What the processes of a job tell each other, beside the program's own calls."""

from typing import Any, NamedTuple

from collectives._diagnostics.callsite import Site
from collectives._diagnostics.deadlock import Failed, Reason, Returned
from collectives.call import Call
from collectives.errors import DeadlockError
from collectives.mpi.codec import register
from collectives.mpi.lanes import LaneKey

Counts = dict[bytes, dict[LaneKey, int]]
"""A number of calls, by communicator and lane."""


@register
class AwaitedCall(NamedTuple):
    channel: bytes
    lane: LaneKey
    position: int
    call: Call
    members: tuple[int, ...]
    is_world: bool
    made_at: Site
    held: Call | None = None
    """As in `Blocked`."""


@register
class AwaitedKeys(NamedTuple):
    ticket: int
    keys: list[str]
    site: Site


@register
class RankStatus(NamedTuple):
    """Where one rank stands. With no waits and no ending, it is outside any call."""

    waits: tuple[AwaitedCall | AwaitedKeys, ...]
    """One for each thread that waits."""
    ending: Returned | Failed | None
    posted: Counts
    left: frozenset[bytes]
    """The communicators in which it takes no further part."""
    timeout: float | None = None
    """The shortest that one of the waits has of its own."""
    queues: tuple[AwaitedCall, ...] = ()
    """The calls that others of the rank's wait behind. Those are not counted as posted."""


@register
class Left(NamedTuple):
    """To a communicator's members: calls that I have not settled will never complete."""

    channel: bytes
    reason: Reason
    settled: dict[LaneKey, int]


@register
class Lost(NamedTuple):
    """To all: I have failed, and leave every communicator."""

    failure: Failed
    settled: Counts


@register
class Refused(NamedTuple):
    """To a communicator's members, where no header will say it: I skip this call."""

    channel: bytes
    position: int
    call: Call


@register
class Arrived(NamedTuple):
    """To the first member of a new group."""

    channel: bytes
    has_room_for_spare: bool


@register
class AllArrived(NamedTuple):
    """From the first member: it is now safe to block while MPI makes the group."""

    channel: bytes
    makes_spare: bool


@register
class StatusUpdate(NamedTuple):
    """To the job's first rank, which looks for deadlocks. None: I am running again."""

    report: RankStatus | None


@register
class Verdict(NamedTuple):
    """From the job's first rank, to all."""

    error: DeadlockError
    timeout: float | None
    """Waits with a longer timeout of their own go on."""


@register
class StatusRequest(NamedTuple):
    """To all, from a rank whose timeout has passed."""


@register
class StatusReply(NamedTuple):
    """The answer to a `StatusRequest`."""

    report: RankStatus


@register
class StoreRequest(NamedTuple):
    """To the job's first rank: apply an operation of `Table`, or "wait" for keys."""

    ticket: int
    operation: str
    arguments: tuple[Any, ...]


@register
class StoreReply(NamedTuple):
    ticket: int
    result: Any
    failure: Failed | None = None
    """Why the keys will not come."""
