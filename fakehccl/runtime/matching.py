"""Pairs up the calls that the members of one communicator make.

Collectives match by position: each member's n-th goes to the n-th `Meeting`, whatever its kind.
Matching by kind would let ranks that disagree wait for ever, where this lets us show both calls.
The last member to arrive compares the calls and moves the data for all, so a collective takes time
in proportion to its members, and no rank runs in between.

A send and a receive match by peer and tag, in the order posted. Nothing is buffered: a send is
complete only once its receive has taken the data, as on the strictest real library.

A member that fails leaves the channel. Every call that needs it then fails at once, now or when it
is posted. Nothing here blocks: completing a `Post` only marks the task that waits for it as ready.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from collectives._diagnostics.callsite import Site
from collectives._diagnostics.deadlock import Failed, Reason
from collectives._diagnostics.mismatch import compare_collectives, compare_messages
from collectives.backend import Work
from collectives.call import Call
from collectives.errors import MismatchError
from fakehccl.runtime.clocks import Stamp, share
from fakehccl.runtime.exchange import exchange
from fakehccl.runtime.queues import MessageQueues

__tracebackhide__ = True


class Owner(Protocol):
    """The rank that has made a call."""

    index: int
    ready: deque[int]
    """The scheduler's tasks that can run."""

    def wait_for(self, post: Post) -> None: ...

    def poll(self, post: Post) -> bool: ...

    def join(self, channel: Channel, rank: int) -> None: ...

    def leave(self, channel: Channel, rank: int, reason: Reason) -> None: ...

    def abandon(self, channel: Channel, rank: int, reason: Reason) -> None: ...


class Post(Work[Any]):
    """One rank's side of one call. `new_post` makes it."""

    __slots__ = (
        "call",
        "channel",
        "data",
        "is_done",
        "meeting",
        "out",
        "owner",
        "peer_received",
        "rank",
        "reason",
        "stamp",
        "waiter",
    )

    owner: Owner
    channel: Channel
    rank: int
    call: Call
    data: Any
    out: Any
    waiter: int | None
    """The task to wake when the call is complete."""
    meeting: Meeting | None
    is_done: bool
    reason: Reason | None
    stamp: Stamp | None
    peer_received: int | None

    @property
    def _peer_received(self) -> int | None:
        return self.peer_received

    def wait(self) -> None:
        self.owner.wait_for(self)

    def done(self) -> bool:
        return self.owner.poll(self)

    def finish(self, reason: Reason | None = None) -> None:
        """Complete the call, or fail it for `reason`."""
        finish_all((self,), reason)


def finish_all(posts: Iterable[Post], reason: Reason | None) -> None:
    """Complete the calls, or fail them for `reason`. Their tasks become ready in this order."""
    for post in posts:
        if not post.is_done:
            post.is_done = True
            post.reason = reason
            post.data = post.meeting = None
            if post.waiter is not None:
                post.owner.ready.append(post.waiter)


def new_post(
    owner: Owner, channel: Channel, rank: int, call: Call, data: Any, out: Any, waiter: int | None
) -> Post:
    """Make a `Post`. Python calls this more quickly than it would an `__init__`."""
    post = Post()
    post.owner = owner
    post.channel = channel
    post.rank = rank
    post.call = call
    post.data = data
    post.out = out
    post.waiter = waiter
    post.is_done = False
    post.meeting = post.reason = post.stamp = post.peer_received = None
    return post


class Meeting:
    """The members' n-th collective calls."""

    __slots__ = ("held", "missing", "number", "posts", "refusals")

    def __init__(self, number: int, size: int) -> None:
        self.number = number
        self.missing = size
        """How many members have yet to arrive, or to be released."""
        self.posts: dict[int, Post] = {}
        self.refusals: dict[int, Call] = {}
        self.held: set[int] = set()
        """The members whose call is posted, but still waits in their device's queue."""

    def has(self, rank: int) -> bool:
        return (rank in self.posts or rank in self.refusals) and rank not in self.held

    def finish(self, reason: Reason | None = None) -> None:
        finish_all(self.in_rank_order(), reason)

    def in_rank_order(self) -> list[Post]:
        return list(map(self.posts.__getitem__, sorted(self.posts)))


class Channel:
    """One communicator, shared by its members. Ranks here count within it."""

    def __init__(self, world_ranks: tuple[int, ...], *, is_world: bool = False) -> None:
        self.world_ranks = world_ranks
        self.made_at: dict[int, Site] = {}
        """Where each member asked for this group."""
        self.is_world = is_world
        self.gone: dict[int, Reason] = {}
        """The members that take no further part, and why."""
        self.forming: dict[tuple[int, ...], Channel] = {}
        """The groups that some of their members have asked for."""
        self._counts = [0] * len(world_ranks)
        """How many collective calls each member has made."""
        self._meetings: dict[int, Meeting] = {}
        self._numbered = 0
        self._mismatch: MismatchError | None = None
        # Unmatched sends and receives: by the peer that they need, then by owner, kind and tag.
        self._mail: dict[int, dict[tuple[int, str, int], deque[Post]]] = {}
        self._queues: MessageQueues[Post] | None = None

    @property
    def has_met(self) -> bool:
        """Whether the members' first call has completed or failed."""
        return bool(self.gone) or (self._counts[0] > 0 and 0 not in self._meetings)

    def post(self, post: Post, is_held: bool = False) -> None:
        """A collective that `is_held` cannot complete before `release`."""
        call = post.call
        if call.dst is not None:
            self._post_message(post, call.dst, "recv")
        elif call.src is not None:
            self._post_message(post, call.src, "send")
        else:
            meeting = post.meeting = self._arrive(post.rank)
            meeting.posts[post.rank] = post
            if is_held:
                meeting.held.add(post.rank)
                meeting.missing += 1
            if (self.gone or self._mismatch) and (reason := self._obstacle(meeting)):
                del self._meetings[meeting.number]
                meeting.finish(reason)
            elif not meeting.missing:
                try:
                    self._conclude(meeting)
                except Exception as error:  # such as MemoryError, which the last to arrive raises
                    post.waiter = None
                    self._fail(meeting, post, error)
                    raise

    def release(self, post: Post) -> None:
        """Let a held collective run."""
        meeting = post.meeting
        assert meeting is not None
        meeting.held.remove(post.rank)
        meeting.missing -= 1
        if not meeting.missing:
            try:
                self._conclude(meeting)
            except Exception as error:  # no rank is running, so each hears of it when it waits
                self._fail(meeting, post, error)

    def _fail(self, meeting: Meeting, last: Post, error: Exception) -> None:
        failure = Failed.of(last.owner.index, error)
        meeting.finish(failure)
        last.owner.leave(self, last.rank, failure)

    def senders_to(self, rank: int, tag: int) -> list[int]:
        """The members whose sends with `tag` wait for `rank`, oldest first."""
        return [peer for peer, *rest in self._mail.get(rank, ()) if rest == ["send", tag]]

    def refuse(self, rank: int, call: Call) -> None:
        meeting = self._arrive(rank)
        meeting.refusals[rank] = call
        if not meeting.missing:
            self._conclude(meeting)

    def leave(self, rank: int, reason: Reason) -> None:
        """Fail every call that needs `rank`, now and later."""
        if rank in self.gone:
            return
        self.gone[rank] = reason
        for number, meeting in list(self._meetings.items()):
            # A refusal needs nothing more of its rank, so that meeting can still be judged.
            if rank not in meeting.refusals:
                del self._meetings[number]
                meeting.finish(reason)
        for queue in self._mail.pop(rank, {}).values():
            for post in queue:
                post.finish(reason)

    def _arrive(self, rank: int) -> Meeting:
        """Count one more collective call of `rank`, and give its meeting."""
        number = self._counts[rank]
        self._counts[rank] = number + 1
        meeting = self._meetings.get(number)
        if meeting is None:
            meeting = self._meetings[number] = Meeting(number, len(self._counts))
        meeting.missing -= 1
        return meeting

    def _obstacle(self, meeting: Meeting) -> Reason | None:
        """Why `meeting` can never complete, if it cannot."""
        reasons = (reason for rank, reason in self.gone.items() if rank not in meeting.refusals)
        return self._mismatch or next(reasons, None)

    def _conclude(self, meeting: Meeting) -> None:
        del self._meetings[meeting.number]
        posts, refusals = meeting.in_rank_order(), meeting.refusals
        calls = [post.call for post in posts]
        for rank in sorted(refusals):
            calls.insert(rank, refusals[rank])
        kind = calls[0].kind
        self._numbered += not calls[0]._follows and kind != "group"
        # After a mismatch the ranks may be out of step, so later calls must not pair either.
        self._mismatch = self._mismatch or compare_collectives(calls, self._numbered, self.is_world)
        if posts and self._mismatch is None:
            if kind == "split":
                self._split(posts)
            else:
                exchange(calls, [post.data for post in posts], [post.out for post in posts])
            if [post for post in posts if post.stamp is not None]:
                share(posts)
        finish_all(posts, self._mismatch)

    def _split(self, posts: Sequence[Post]) -> None:
        """Each post's data is its color and key; its out becomes its new channel and rank."""
        colors: dict[int, list[Post]] = {}
        for post in posts:
            if post.data[0] is not None:
                colors.setdefault(post.data[0], []).append(post)
        for members in colors.values():
            members.sort(key=lambda post: post.data[1])
            channel = Channel(tuple(post.owner.index for post in members))
            for rank, post in enumerate(members):
                post.out = channel, rank
                channel.made_at[rank] = post.call.site
                post.owner.join(channel, rank)

    def _post_message(self, post: Post, peer: int, wanted: str) -> None:
        if peer in self.gone:
            post.finish(self.gone[peer])
            return
        tag, inbox = post.call.tag, self._mail.get(post.rank)
        if self._queues is None and post.call._launch.is_queued:
            self._queues = MessageQueues()
        if self._queues is not None:
            self._post_in_order(post, peer, self._queues)
            return
        if inbox is None or (queue := inbox.get((peer, wanted, tag))) is None:
            outbox = self._mail.setdefault(peer, {})
            outbox.setdefault((post.rank, post.call.kind, tag), deque()).append(post)
            return
        other = queue.popleft()
        if not queue:
            del inbox[peer, wanted, tag]
            if not inbox:
                del self._mail[post.rank]
        self._pair(other, post)

    def _post_in_order(self, post: Post, peer: int, queues: MessageQueues[Post]) -> None:
        """Each pair that completes may start the next message of both its ranks."""
        queues.add(post)
        key = post.rank, post.call.kind, post.call.tag
        self._mail.setdefault(peer, {}).setdefault(key, deque()).append(post)
        started = [post]
        while started:
            call, rank = started[-1].call, started.pop().rank
            src, dst = (rank, call.dst) if call.src is None else (call.src, rank)
            assert dst is not None
            ends = [(self._mail.get(dst, {}), (src, "send", call.tag))]
            ends.append((self._mail.get(src, {}), (dst, "recv", call.tag)))
            while all(key in box and queues.is_running(box[key][0]) for box, key in ends):
                self._pair(*(box[key].popleft() for box, key in ends))
                for box, key in ends:
                    if not box[key]:
                        del box[key]
                started += filter(None, map(queues.first, (src, dst)))

    def _pair(self, other: Post, post: Post) -> None:
        send, recv = (other, post) if other.call.kind == "send" else (post, other)
        mismatch = compare_messages(send.call, recv.call)
        if mismatch is None:
            recv.out[...] = send.data
            recv.peer_received = send.call._launch.received
            if post.stamp is not None or other.stamp is not None:
                share([send, recv])
        other.finish(mismatch)
        post.finish(mismatch)
