"""What the tasks of one run wait for, and how their waits end when none of them can.

A task that waits for a call is woken by whoever completes it, and costs nothing meanwhile. Other
waits, as for a key of the store, are conditions. Nobody announces that one has come true, so they
are tested only when no task is ready or a task polls, which keeps them out of every call's path.

When no task is ready and no condition holds, that is a deadlock. It is not raised from here. Each
waiting call fails with the same error, so every rank unwinds through its own `finally` blocks, and
a program may catch the error and go on with a new group. If some waits have timeouts, only the
shortest fails, as it would on real hardware.

A loop that polls is always ready, and would hide a deadlock for ever. So polls are counted, and
very many with no call between them count as waiting.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from collectives._diagnostics.callsite import NOWHERE, Site
from collectives._diagnostics.deadlock import Blocked, Elsewhere, Standing
from collectives.errors import CollectiveError, DeadlockError, PeerLostError
from fakehccl.runtime.clocks import Clocks
from fakehccl.runtime.deadlines import Deadlines
from fakehccl.runtime.device_queues import DeviceQueues
from fakehccl.runtime.matching import Post
from fakehccl.runtime.scheduler import Scheduler

__tracebackhide__ = True

# Polling cannot be told from waiting, so this many polls in which no rank makes a call count as it.
MOST_IDLE_POLLS = 100_000
# In a large world, a few polls by each rank between pieces of its work would add up to that.
FEWEST_IDLE_POLLS_EACH = 1000


class Condition(NamedTuple):
    """Something other than a call that a task waits for."""

    rank: int
    holds: Callable[[], bool]
    doing: str
    site: Site


class Service(Protocol):
    """Matches calls by rules of its own, as MPI's. Its tasks wait for conditions."""

    def advance(self) -> bool:
        """No condition holds. Do something that may change that, or give False."""

    def relax(self) -> bool:
        """The last chance before a deadlock: whether `advance` may now get further."""

    def diagnose(self, standings: dict[int, Standing]) -> DeadlockError: ...

    def finish(self, rank: int) -> None: ...

    def notes(self) -> list[str]: ...


class Waits:
    """Everything here is by task."""

    def __init__(self, scheduler: Scheduler, diagnose: Callable[[], DeadlockError]) -> None:
        self.scheduler = scheduler
        self.awaited: dict[int, Post] = {}
        self.deadlines = Deadlines()
        self.device_queues = DeviceQueues()
        self.service: Service | None = None
        self.idle_polls = 0
        self.lost: dict[int, None] = {}
        """The ranks whose failures were their own, not caused by a peer's."""
        self.dead: dict[int, None] = {}
        """Those, and the ranks that they took along, in the order in which they failed."""
        self.has_ended = False
        self.clocks: Clocks | None = None
        """None until a rank has touched a file."""
        self._diagnose = diagnose
        self._polled: dict[int, Post] = {}
        self._conditions: dict[int, Condition] = {}
        self._verdicts: dict[int, BaseException] = {}

    def wait_until(self, task: int, condition: Condition) -> None:
        while not condition.holds():
            self._conditions[task] = condition
            self.scheduler.block(task)
            if task in self._verdicts:
                raise self._verdicts.pop(task)

    def end_conditions(self, rank: int, error: BaseException) -> None:
        """Raise `error` in the tasks of `rank` that wait for a condition."""
        for task in [task for task, found in self._conditions.items() if found.rank == rank]:
            self._end_condition(task, error)

    def poll(self, task: int, post: Post) -> None:
        """Let the others run once."""
        if self.idle_polls == 0:
            self._polled.clear()
        self.idle_polls += 1
        self._polled[task] = post
        limit = max(MOST_IDLE_POLLS, FEWEST_IDLE_POLLS_EACH * len(self._polled))
        if self.scheduler.engine.has_absent_tasks():  # one of them may yet make the call
            self.idle_polls = 0
        if not self._wake_satisfied() and self.idle_polls >= limit:
            self._declare_deadlock()
        self.scheduler.pause(task)

    def pause(self, task: int) -> None:
        """Let the others run once, for a task that waits for something we cannot see."""
        self._wake_satisfied()
        self.scheduler.pause(task)

    def on_stall(self) -> None:
        """No task is ready, and some rank is unfinished."""
        self.forget_polls()
        if not self._wake_satisfied() and not self.scheduler.engine.wait_for_absent_tasks():
            self._declare_deadlock()

    def forget_polls(self) -> None:
        self._polled.clear()

    def standings(self) -> dict[int, Standing]:
        """Of the ranks that wait. One with several tasks is shown by the first."""
        found: list[tuple[int, int, Standing]] = []
        absent: dict[object, tuple[int, ...]] = {}
        for task, awaited in self._stuck():
            post = self.device_queues.blocker(awaited)
            held = self.device_queues.first_held_call(post.owner.index)
            is_world = post.channel.is_world or post.call.kind == "group"
            made_at = post.channel.made_at.get(post.rank, NOWHERE)
            blocked = Blocked(post.call, _needs(post, absent), is_world, post.channel, made_at)
            found.append((task, post.owner.index, blocked._replace(held=held)))
        for task, condition in self._conditions.items():
            found.append((task, condition.rank, Elsewhere(condition.doing, condition.site)))
        found.sort(key=lambda entry: entry[0], reverse=True)
        return {rank: standing for _, rank, standing in found}

    def _stuck(self) -> Iterator[tuple[int, Post]]:
        posts = self._polled | self.awaited
        return ((task, posts[task]) for task in sorted(posts) if not posts[task].is_done)

    def _wake_satisfied(self) -> bool:
        ready, before = self.scheduler.ready, len(self.scheduler.ready)
        while self.device_queues.advance():
            self.idle_polls = 0
        while True:
            satisfied = [task for task, waited in self._conditions.items() if waited.holds()]
            if (
                satisfied
                or len(ready) > before
                or self.service is None
                or not self.service.advance()
            ):
                break
        for task in satisfied:
            del self._conditions[task]
            self.scheduler.wake(task)
        return len(ready) > before

    def _declare_deadlock(self) -> None:
        self.idle_polls = 0
        if self.service is not None and self.service.relax() and self._wake_satisfied():
            return
        error, stuck = self._diagnose(), dict(self._stuck())
        waiting, overdue = {*stuck, *self._conditions}, self.deadlines.overdue()
        if failing := [task for task in overdue if task in waiting]:
            table = "\n".join(line for line in str(error).splitlines() if line.startswith(" "))
            headline = f"a wait has lasted past its timeout of {overdue[failing[0]]:g} s"
            error = DeadlockError(f"{headline}\n{table}\nIf a rank is only slow, allow longer.")
        failing = failing or self.deadlines.shortest(waiting)
        stuck = {task: stuck[task] for task in sorted(failing) if task in stuck}
        for task in sorted(failing):
            if task in stuck:
                stuck[task].finish(error)
            else:
                self._end_condition(task, self._verdict(self._conditions[task], error))
        # Before anybody runs: a rank that catches the error must not meet a call that has failed.
        for post in stuck.values():
            post.owner.abandon(post.channel, post.rank, error)

    def _verdict(self, condition: Condition, deadlock: DeadlockError) -> CollectiveError:
        if not self.lost:
            return DeadlockError(*deadlock.args)
        first = next(iter(self.lost))
        text = f"rank {first} has failed while rank {condition.rank} {condition.doing}"
        return PeerLostError(text, self.lost)

    def _end_condition(self, task: int, error: BaseException) -> None:
        del self._conditions[task]
        self._verdicts[task] = error
        self.scheduler.wake(task)


def _needs(post: Post, absent: dict[object, tuple[int, ...]]) -> tuple[int, ...]:
    """The world ranks that a call waits for. `absent` keeps one answer for each meeting."""
    members, meeting = post.channel.world_ranks, post.meeting
    if meeting is None:
        peer = post.call.src if post.call.dst is None else post.call.dst
        assert peer is not None
        return (members[peer],)
    if meeting not in absent:
        absent[meeting] = tuple(w for rank, w in enumerate(members) if not meeting.has(rank))
    return absent[meeting]
