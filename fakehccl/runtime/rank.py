"""One emulated rank: the calls that it makes, and how it fails.

Every call first checks that it comes from the rank's own stack. Ranks that share a process can
reach each other's communicators through a global, and a call on the wrong one would corrupt the
schedule instead of failing.

A rank that fails leaves all its groups at once, so its peers get an error that names it instead of
a deadlock. The failure is permanent even if the program catches the exception, as a crash would be.

A run may have hundreds of thousands of these objects, and the garbage collector visits all that
they hold. So a rank keeps few containers, and refers to its groups only weakly.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from collectives._diagnostics.callsite import Site
from collectives._diagnostics.deadlock import Failed, Reason, error_for, leak_error
from collectives.call import Call
from collectives.errors import UnsupportedError
from fakehccl.runtime.clocks import Stamp
from fakehccl.runtime.matching import Channel, Post, new_post
from fakehccl.runtime.waits import Condition, Waits

__tracebackhide__ = True

current_rank: ContextVar[Rank | None] = ContextVar("current_rank", default=None)

_FEWEST_GROUPS_PRUNED = 16


class Rank:
    """Its methods are called from its own tasks, except `join`, `leave`, `abandon` and `fail`."""

    __slots__ = (
        "_groups",
        "_prune_at",
        "_scheduler",
        "_unwaited",
        "_waits",
        "_world",
        "error",
        "failure",
        "has_returned",
        "hold_receive",
        "index",
        "last_call",
        "ready",
        "tasks",
    )

    def __init__(self, index: int, world: Channel, waits: Waits) -> None:
        self.index = index
        self.tasks: tuple[int, ...] = (index,)
        self.last_call: Call | None = None
        self.has_returned = False
        self.error: BaseException | None = None
        self.failure: Failed | None = None
        self.hold_receive: Callable[[Post], object] | None = None
        """If set, it gets a non-blocking receive in place of the channel."""
        self.ready = waits.scheduler.ready
        self._world = world
        self._waits = waits
        self._scheduler = waits.scheduler
        self._unwaited: dict[Post, None] = {}
        self._groups: dict[weakref.ref[Channel], int] = {}
        """Its number in each group that it has joined."""
        self._prune_at = _FEWEST_GROUPS_PRUNED

    def join(self, channel: Channel, rank: int) -> None:
        """Become member `rank` of a group, which must hear of it if this rank fails."""
        if len(self._groups) >= self._prune_at:
            self._groups = {ref: own for ref, own in self._groups.items() if ref() is not None}
            self._prune_at = _FEWEST_GROUPS_PRUNED + 2 * len(self._groups)
        self._groups[weakref.ref(channel)] = rank
        if self.failure is not None:
            channel.leave(rank, self.failure)

    def post(
        self, channel: Channel, rank: int, call: Call, data: Any, out: Any, is_blocking: bool
    ) -> Post:
        """Start a call as member `rank` of `channel`, and wait for it if it is blocking."""
        task, scheduler, waits = self._caller(), self._scheduler, self._waits
        if scheduler.is_shuffled:
            scheduler.pause(task)
        if rank in channel.gone:
            self.leave(channel, rank, reason := channel.gone[rank])
            raise error_for(reason, self.index, call, waits.lost, waits.dead)
        self.last_call = call
        waits.idle_polls = 0
        # Awaited before it is posted, so that the last to arrive resumes in rank order too.
        post = new_post(self, channel, rank, call, data, out, task if is_blocking else None)
        if waits.clocks is not None:
            post.stamp = Stamp(waits.clocks.release(self.index))
        if not is_blocking:
            self._unwaited[post] = None
            if self.hold_receive is not None and call.src is not None:
                self.hold_receive(post)
                return post
        if call._launch.device_queue:
            waits.device_queues.post(post)
        else:
            channel.post(post)
        if is_blocking:
            waits.awaited[task] = post
            scheduler.engine.suspend(task)
            del waits.awaited[task]
            if post.reason is not None or post.stamp is not None:
                self._end_wait(post)
        return post

    def refuse(self, channel: Channel, rank: int, call: Call) -> None:
        if self._own_task() is not None and self.error is None and rank not in channel.gone:
            self.last_call = call
            channel.refuse(rank, call)

    def wait_for(self, post: Post) -> None:
        task = self._caller()
        self._unwaited.pop(post, None)
        if not post.is_done:
            post.waiter = task
            self._waits.awaited[task] = post
            self._scheduler.engine.suspend(task)
            del self._waits.awaited[task]
        elif self._scheduler.is_shuffled:
            self._scheduler.pause(task)
        self._end_wait(post)

    def poll(self, post: Post) -> bool:
        task = self._caller()
        if not post.is_done:
            self._waits.poll(task, post)
        if post.is_done:
            self._learn(post)
        return post.is_done

    def pause(self) -> None:
        """Let the other ranks run once."""
        self._waits.pause(self._caller())

    def wait_until(self, holds: Callable[[], bool], doing: str, site: Site) -> None:
        """Let other ranks run until `holds()`, which any rank may call. The rest is for errors."""
        self._waits.wait_until(self._caller(), Condition(self.index, holds, doing, site))

    def yield_if_shuffled(self) -> None:
        task = self._caller()
        if self._scheduler.is_shuffled:
            self._scheduler.pause(task)

    def check_for_leaks(self) -> None:
        if self._waits.service is not None:
            self._waits.service.finish(self.index)
        if posts := self._open_posts():
            raise leak_error(self.index, [post.call for post in posts])

    def fail(self, error: BaseException, failure: Failed | None = None) -> None:
        """Take no further part in any communicator. `failure` is what peers' errors say."""
        if self.error is not None:
            return
        self.error = error
        self.failure = failure = failure or Failed.of(self.index, error)
        waits = self._waits
        waits.lost[failure.rank] = waits.dead[failure.rank] = waits.dead[self.index] = None
        self.leave(self._world, self.index, failure)
        for ref, rank in list(self._groups.items()):
            if (channel := ref()) is not None:
                self.leave(channel, rank, failure)
        waits.end_conditions(self.index, error)

    def leave(self, channel: Channel, rank: int, reason: Reason) -> None:
        """Leave with an error that the program is about to see. Its open calls are then no leak."""
        self.abandon(channel, rank, reason)
        for post in [post for post in self._unwaited if post.channel is channel]:
            del self._unwaited[post]

    def abandon(self, channel: Channel, rank: int, reason: Reason) -> None:
        """Fail this rank's open calls on a channel, and take no further part in it."""
        for post in self._open_posts():
            if post.channel is channel:
                post.finish(reason)
        channel.leave(rank, reason)

    def _open_posts(self) -> list[Post]:
        posts = list(self._unwaited)
        for task in self.tasks:
            if (post := self._waits.awaited.get(task)) is not None and not post.is_done:
                posts.append(post)
        return posts

    def _end_wait(self, post: Post) -> None:
        """Raise the error of a call that has failed, or else update this rank's clock."""
        waits = self._waits
        if (reason := post.reason) is not None:
            self.leave(post.channel, post.rank, reason)
            raise error_for(reason, self.index, post.call, waits.lost, waits.dead)
        self._learn(post)

    def _learn(self, post: Post) -> None:
        """For finding races on files: what the call's peers did before it is now in the past."""
        if post.stamp is not None:
            assert self._waits.clocks is not None
            self._waits.clocks.complete(self.index, post.stamp)

    def _own_task(self) -> int | None:
        """The task of this rank's that is calling, if it is one."""
        task = self._scheduler.running
        return task if task in self.tasks and self._scheduler.engine.is_on_stack_of(task) else None

    def _caller(self) -> int:
        """The same for a call, which is refused if it comes from elsewhere."""
        task = self._scheduler.running
        if task not in self.tasks or not self._scheduler.engine.is_on_stack_of(task):
            raise UnsupportedError(self._describe_wrong_caller())
        if self.error is not None:
            raise self.error  # it has crashed, and the program caught that
        return task

    def _describe_wrong_caller(self) -> str:
        other = current_rank.get()
        if self.has_returned or self._waits.has_ended:
            return describe_ended(self.index)
        if other is not None and other is not self:
            return (
                f"rank {other.index} used a communicator of rank {self.index}. Emulated ranks "
                "share module globals: pass the communicator as an argument instead"
            )
        return (
            f"a thread other than that of rank {self.index} used its communicator, which needs "
            "engine='process'; choose that, or make every call from the rank's own thread"
        )


def describe_ended(rank: int) -> str:
    return (
        f"this communicator belongs to rank {rank}, which has ended; "
        "use a communicator only inside the function that was given it"
    )
