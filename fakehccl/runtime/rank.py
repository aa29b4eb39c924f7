"""One emulated rank: what it waits for, and how it fails."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

from collectives._diagnostics.callsite import Site, call_site
from collectives._diagnostics.deadlock import Failed, Reason, error_for, leak_error
from collectives.call import Call
from collectives.errors import CollectiveError, UnsupportedError
from fakehccl.runtime.matching import Channel, Post

if TYPE_CHECKING:
    from fakehccl.runtime.world import World

__tracebackhide__ = True

current_rank: ContextVar[Rank | None] = ContextVar("current_rank", default=None)


class Condition(NamedTuple):
    """Something other than a call that a rank waits for."""

    holds: Callable[[], bool]
    doing: str
    site: Site


class Rank:
    def __init__(self, world: World, index: int) -> None:
        self.world = world
        self.index = index
        self.local: dict[object, Any] = {}
        """Room for what adapters keep for each rank."""
        self.awaited: Post | None = None
        self.last_call: Call | None = None
        self.has_returned = False
        self.error: BaseException | None = None
        self.failure: Failed | None = None
        self.verdict: CollectiveError | None = None
        """Set by the world to end a wait for a condition that can never hold."""
        self._scheduler = world.scheduler
        self._unwaited: dict[Post, None] = {}
        self._groups: WeakKeyDictionary[Channel, int] | None = None

    def join(self, channel: Channel, rank: int) -> None:
        """Become member `rank` of a group, which must hear of it if this rank fails."""
        if self._groups is None:
            self._groups = WeakKeyDictionary()
        self._groups[channel] = rank
        if self.failure is not None:
            channel.leave(rank, self.failure)

    def start(self, channel: Channel, rank: int, call: Call, data: Any, out: Any) -> Post:
        post = self._prepare(channel, rank, call, data, out)
        self._unwaited[post] = None
        channel.post(post)
        return post

    def run(self, channel: Channel, rank: int, call: Call, data: Any, out: Any) -> Post:
        # Awaited before it is posted, so that the last to arrive resumes in rank order too.
        post = self.awaited = self._prepare(channel, rank, call, data, out)
        channel.post(post)
        self._scheduler.block(self.index)
        if post.reason is not None:
            self._raise(post, post.reason)
        return post

    def refuse(self, channel: Channel, rank: int, call: Call) -> None:
        if self.is_caller() and self.error is None and rank not in channel.gone:
            self.last_call = call
            channel.refuse(rank, call)

    def wait_for(self, post: Post) -> None:
        self._require_caller()
        self._unwaited.pop(post, None)
        if not post.is_done:
            self.awaited = post
            self._scheduler.block(self.index)
        elif self._scheduler.is_shuffled:
            self._scheduler.give_way(self.index)
        if post.reason is not None:
            self._raise(post, post.reason)

    def poll(self, post: Post) -> bool:
        self._require_caller()
        if not post.is_done:
            self.world.poll(self, post)
        return post.is_done

    def wait_until(self, holds: Callable[[], bool], doing: str) -> None:
        """Let other ranks run until `holds()`, which any rank may call. `doing` is for errors."""
        self._require_caller()
        while not holds():
            self.world.conditions[self] = Condition(holds, doing, call_site())
            self._scheduler.block(self.index)
            verdict, self.verdict = self.verdict, None
            if verdict is not None:
                raise verdict

    def wake(self) -> None:
        self.awaited = None
        self._scheduler.wake(self.index)

    def check_for_leaks(self) -> None:
        if self._unwaited:
            raise leak_error(self.index, [post.call for post in self._unwaited])

    def fail(self, error: BaseException, site: Site | None = None) -> None:
        """Take no further part in any communicator."""
        if self.error is not None:
            return
        self.error = error
        self.failure = Failed.of(self.index, error)
        if site is not None:
            self.failure = self.failure._replace(site=site)
        self.world.record_failure(self, self.failure)
        groups = [] if self._groups is None else list(self._groups.items())
        for channel, rank in [(self.world.channel, self.index), *groups]:
            self.leave(channel, rank, self.failure)

    def leave(self, channel: Channel, rank: int, reason: Reason) -> None:
        for post in [post for post in self._unwaited if post.channel is channel]:
            del self._unwaited[post]  # the error has been raised, so this is no leak
            post.finish(reason)
        channel.leave(rank, reason)

    def _prepare(self, channel: Channel, rank: int, call: Call, data: Any, out: Any) -> Post:
        self._require_caller()
        if self._scheduler.is_shuffled:
            self._scheduler.give_way(self.index)
        if rank in channel.gone:
            raise error_for(channel.gone[rank], self.index, call, self.world.lost, self.world.dead)
        self.last_call = call
        self.world.idle_polls = 0
        return Post(self, channel, rank, call, data, out)

    def _raise(self, post: Post, reason: Reason) -> None:
        self.leave(post.channel, post.rank, reason)
        raise error_for(reason, self.index, post.call, self.world.lost, self.world.dead)

    def is_caller(self) -> bool:
        scheduler = self._scheduler
        return scheduler.running == self.index and scheduler.engine.is_on_stack_of(self.index)

    def _require_caller(self) -> None:
        if not self.is_caller():
            raise UnsupportedError(self._describe_stranger())
        if self.error is not None:
            raise self.error  # it has crashed, and the program caught that

    def _describe_stranger(self) -> str:
        other = current_rank.get()
        if self.has_returned or self.world.has_ended:
            return (
                f"this communicator belongs to rank {self.index}, which has ended; "
                "use a communicator only inside the function that was given it"
            )
        if other is not None and other is not self:
            return (
                f"rank {other.index} used a communicator of rank {self.index}. Emulated ranks "
                "share module globals: pass the communicator as an argument instead"
            )
        return (
            f"a thread other than that of rank {self.index} used its communicator. The order of "
            "such calls could differ between ranks: make every call from the rank's own thread"
        )
