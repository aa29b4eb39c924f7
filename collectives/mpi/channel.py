"""The state of one communicator in this process, and what happens to it after an error.

MPI cannot cancel a collective, and after a mismatch nobody knows which messages are on their way.
So a rank that meets an error leaves the communicator for good. It tells the other members why, and
how many calls it has completed in each lane. Their calls up to that number can still finish, and
later ones raise the same error in place of hanging.

Several handles can share a channel, as those that repeated calls of `init()` return do.
"""

from __future__ import annotations

import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from mpi4py import MPI

from collectives._calls.threads import OpenCollectives
from collectives._calls.timeouts import own_timeout
from collectives._diagnostics.callsite import Site
from collectives._diagnostics.deadlock import Failed, Reason
from collectives._diagnostics.format import format_ranks, format_table, group_rows
from collectives._diagnostics.mismatch import name_group
from collectives.call import Call
from collectives.errors import MismatchError
from collectives.mpi.headers import Headers
from collectives.mpi.lanes import COLLECTIVES, Lane, LaneCall, LaneKey, counterpart
from collectives.mpi.monitor import messages
from collectives.mpi.monitor.mailbox import Mailbox

WORLD = b""


class MpiChannel:
    """One communicator. Its `name` is the same on every member."""

    def __init__(
        self,
        mailbox: Mailbox,
        name: bytes,
        world_ranks: tuple[int, ...],
        made_at: Site,
        channels: Mapping[bytes, MpiChannel],
    ) -> None:
        """`channels` are all those of the job."""
        self._channels = channels
        self.mailbox = mailbox
        self.made_at = made_at
        self.name = name
        self.world_ranks = world_ranks
        self.rank = world_ranks.index(mailbox.rank)
        self.comm = MPI.Intracomm(MPI.COMM_NULL)
        self.spare = self.comm
        """A duplicate of `comm`, which `to_mpi4py` gives the user for their own MPI calls."""
        self.owns_spare = name != WORLD
        self.collectives = Lane(COLLECTIVES, self.leave_on_error)
        self.headers = Headers(self.collectives, self.rank, len(world_ranks), name == WORLD)
        self.open_collectives = OpenCollectives(mailbox.rank)
        self.lanes = {COLLECTIVES: self.collectives}
        self.routes: defaultdict[tuple[bool, bool], dict[int, Any]] = defaultdict(dict)
        """Each `CallRoute`, by its handles' `check` and `ordered`, then by its call's id."""
        self.last_queued: LaneCall | None = None
        self.numbered = 0
        """How many collectives the user has made, as errors count them."""
        self.reason: Reason | None = None
        """Why this rank has left."""
        self.has_raised = False
        """Whether the program has been told so. Its open calls here are then no leak."""
        self.gone: dict[int, tuple[Reason, dict[LaneKey, int]]] = {}
        """The other members that have left, why, and how many calls they had settled."""
        self.refusals: dict[int, dict[int, Call]] = {}
        """By position and world rank, the unchecked calls that are known to have been refused."""
        self.arrivals: dict[int, bool] = {}
        """The members that have asked for this group, and whether each has room for a spare."""
        self.is_connecting = False
        self.mpi_error: MPI.Exception | None = None
        """Why MPI could not make the group."""
        self.is_released = False
        self._children: Counter[tuple[int, tuple[int, ...]]] = Counter()

    def lane(self, key: LaneKey) -> Lane:
        lane = self.lanes.get(key)
        if lane is None:
            lane = self.lanes[key] = Lane(key, self.leave_on_error)
            if key[1] in self.gone:
                self._stop(lane, *self.gone[key[1]])
        return lane

    def enqueue(self, operation: LaneCall) -> None:
        """Run a message only after this rank's earlier queued ones."""
        if self.last_queued is not None and not self.last_queued.is_done:
            operation.queue_behind(self.last_queued)
        self.last_queued = operation

    def describe_queues(self) -> list[messages.AwaitedCall]:
        """The calls that this group's held messages and collectives wait behind."""
        lanes = self.lanes.values() if self.last_queued else [self.collectives]
        return [self.describe(held) for lane in lanes if (held := lane.first_held)]

    def describe(self, operation: LaneCall) -> messages.AwaitedCall:
        """The call that must complete first for `operation` to. It may be another group's."""
        first, channels = operation.blocker, self._channels.values()
        owner = next((other for other in channels if other.collectives is first.lane), self)
        held = filter(None, (other.collectives.first_held for other in channels))
        return messages.AwaitedCall(
            owner.name,
            first.lane.key,
            first.position,
            first.call,
            owner.world_ranks,
            owner.name == WORLD or first.call.members is not None,
            owner.made_at,
            next((call.call for call in held if call.behind and not call.behind.is_held), None),
        )

    def name_child(self, members: tuple[int, ...]) -> bytes:
        """A name for the next group of these members. Each computes the same, with no message.

        After a deadlock some members may have tried and others not, so the count starts again.
        """
        key = self.mailbox.deadlocks, members
        self._children[key] += 1
        text = repr((self.name, key, self._children[key]))
        return hashlib.blake2b(text.encode(), digest_size=16).digest()

    def leave(self, reason: Reason) -> None:
        """Take no further part, and tell the other members."""
        if self.reason is None:
            settled = self.abandon(reason)
            self.mailbox.send(messages.Left(self.name, reason, settled), *self.others)

    def leave_on_error(self, error: BaseException) -> None:
        self.has_raised = True
        self.leave(Failed.of(self.mailbox.rank, error))

    def abandon(self, reason: Reason) -> dict[LaneKey, int]:
        """Fail this rank's unfinished calls. Gives how many in each lane the others can finish."""
        self.reason = self.reason or reason
        for lane in self.lanes.values():
            position = lane.settled
            for operation in lane.queue:
                if operation.call._refusal is None:
                    break
                position += 1  # a refused call still runs, so that the others learn of it
            lane.fail_from(position, reason)
        return self.count_calls()

    def count_calls(self) -> dict[LaneKey, int]:
        """How many calls this rank has made in each lane, less those that it gave up by leaving."""
        if self.reason is None:
            return {key: lane.started for key, lane in self.lanes.items()}
        return {key: lane.settled + len(lane.queue) for key, lane in self.lanes.items()}

    def lose(self, peer: int, reason: Reason, settled: dict[LaneKey, int]) -> None:
        """Fail every call that needs more of `peer`, now and later."""
        if peer in self.gone:
            return
        self.gone[peer] = reason, settled
        for key, lane in self.lanes.items():
            if key is COLLECTIVES or key[1] == peer:
                self._stop(lane, reason, settled)

    def _stop(self, lane: Lane, reason: Reason, settled: dict[LaneKey, int]) -> None:
        lane.fail_from(settled.get(counterpart(lane.key, self.mailbox.rank), 0), reason)

    def hear_refusal(self, peer: int, position: int, call: Call) -> None:
        self.refusals.setdefault(position, {})[peer] = call
        self.check_refusals()

    def check_refusals(self) -> None:
        """Leave if this rank has made an unchecked call that another has refused."""
        lane = self.collectives
        own = {operation.position: operation.call for operation in lane.queue}
        for position, refused in self.refusals.items():
            call = own.get(position)
            if position < lane.posted and (call is None or call._refusal is None):
                rows = group_rows((rank, (str(c), c.site)) for rank, c in refused.items())
                if call is not None:
                    rows[str(call), call.site] = [self.mailbox.rank]
                where = name_group(self.world_ranks, self.name == WORLD)
                self.leave(
                    MismatchError(
                        f"a call on {where} was refused on {format_ranks(refused)}\n"
                        f"{format_table(rows)}\nA refused call still counts as a call."
                    )
                )
                return

    @property
    def others(self) -> list[int]:
        return [rank for rank in self.world_ranks if rank != self.mailbox.rank]

    @property
    def is_idle(self) -> bool:
        return not any(lane.queue for lane in self.lanes.values())

    def free(self) -> None:
        self.headers.free()
        if self.owns_spare and self.spare:
            self.spare.Free()
        # After an error, messages may still be on their way. They must not reach a later
        # communicator that reuses this context, so it is never given back.
        if self.comm and self.reason is None and not self.gone and self.is_idle:
            self.comm.Free()


class CallWait:
    """A call on a channel, as the watchdog sees it."""

    __slots__ = ("channel", "operation", "own_timeout")

    def __init__(self, channel: MpiChannel, operation: LaneCall) -> None:
        self.channel, self.operation = channel, operation
        self.own_timeout = own_timeout.get()

    @property
    def is_done(self) -> bool:
        return self.operation.is_done

    @property
    def is_moving_data(self) -> bool:
        return self.operation.is_matched

    @property
    def timeout(self) -> float | None:
        return self.own_timeout or self.operation.options.timeout

    @property
    def obstacle(self) -> LaneCall | None:
        first = self.operation.blocker
        return None if first.is_matched else first

    def describe(self) -> messages.AwaitedCall:
        return self.channel.describe(self.operation)

    def fail(self, reason: Reason) -> None:
        self.channel.leave(reason)
        self.operation.lane.fail_from(0, reason)  # `leave` lets a refused call run on
