"""All the ranks of one run: their start, their end, and the verdict when none can go on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from collectives._diagnostics.callsite import site_of, site_of_raise
from collectives._diagnostics.deadlock import (
    Blocked,
    Elsewhere,
    Failed,
    Returned,
    Standing,
    deadlock_error,
    format_standings,
)
from collectives.errors import PeerLostError
from fakehccl.runtime.matching import Channel, Post
from fakehccl.runtime.rank import Condition, Rank, current_rank
from fakehccl.runtime.scheduler import Scheduler
from fakehccl.runtime.switching import Engine, Stopped

__tracebackhide__ = True

# Polling cannot be told from waiting, so this many polls in which no rank makes a call count as it.
MOST_IDLE_POLLS = 100_000
# In a large world, a few polls by each rank between pieces of its work would add up to that.
FEWEST_IDLE_POLLS_EACH = 1000


class Interrupt(BaseException):
    """Ends the whole run at once, as `KeyboardInterrupt` does, wherever it is raised."""


class World:
    active: list[World] = []  # noqa: RUF012 (shared on purpose)
    """The runs in progress in this process."""

    def __init__(self, size: int, engine: type[Engine], seed: int | None = None) -> None:
        self.seed = seed
        self.scheduler = Scheduler(size, engine, seed, self._main, self._on_stall)
        self.channel = Channel(tuple(range(size)), is_world=True)
        self.ranks = [Rank(self, index) for index in range(size)]
        self.results: list[Any] = [None] * size
        self.failed: list[Rank] = []
        """In the order in which they failed."""
        self.lost: dict[int, None] = {}
        """The ranks whose failures were their own, not caused by a peer's."""
        self.dead: dict[int, None] = {}
        """Those, and the ranks that they took along."""
        self.shared: dict[object, Any] = {}
        """Room for what adapters keep for the whole run."""
        self.conditions: dict[Rank, Condition] = {}
        self.idle_polls = 0
        self.has_ended = False
        self._polling: dict[Rank, Post] = {}
        self._unfinished = size

    def run(self, body: Callable[[Rank], Any]) -> None:
        """Run `body` as each rank, and fill `results` and `failed`. Only interrupts are raised."""
        self._body = body
        World.active.append(self)
        try:
            self.scheduler.engine.run()
        except BaseException as interrupt:
            self._stop(interrupt)
            raise
        finally:
            self.has_ended = True
            World.active.remove(self)
            self.scheduler.hand_state_to(None)

    def _main(self, index: int) -> None:
        rank = self.ranks[index]
        current_rank.set(rank)
        try:
            self.results[index] = self._body(rank)
            rank.check_for_leaks()
            rank.has_returned = rank.error is None
        except (KeyboardInterrupt, Interrupt, Stopped):
            raise
        except BaseException as error:
            if not self.scheduler.engine.is_stopping:
                rank.fail(error)
        self._unfinished -= 1

    def record_failure(self, rank: Rank, failure: Failed) -> None:
        self.failed.append(rank)
        self.lost[failure.rank] = self.dead[failure.rank] = self.dead[rank.index] = None

    def poll(self, rank: Rank, post: Post) -> None:
        """Let the others run once."""
        if self.idle_polls == 0:
            self._polling.clear()
        self.idle_polls += 1
        self._polling[rank] = post
        limit = max(MOST_IDLE_POLLS, FEWEST_IDLE_POLLS_EACH * len(self._polling))
        if not self._wake_satisfied() and self.idle_polls >= limit:
            self._declare_deadlock()
        self.scheduler.give_way(rank.index)

    def pause(self, rank: Rank) -> None:
        """Let the others run once, for a rank that waits for something we cannot see."""
        self._wake_satisfied()
        self.scheduler.give_way(rank.index)

    def _on_stall(self) -> None:
        self._polling.clear()
        if self._unfinished and not self._wake_satisfied():
            self._declare_deadlock()

    def _wake_satisfied(self) -> bool:
        satisfied = [rank for rank, condition in self.conditions.items() if condition.holds()]
        for rank in satisfied:
            del self.conditions[rank]
            rank.wake()
        return bool(satisfied)

    def _declare_deadlock(self) -> None:
        self.idle_polls = 0
        error = deadlock_error(self._standings())
        stuck = []
        for rank in self.ranks:
            if (post := rank.awaited or self._polling.get(rank)) and not post.is_done:
                post.finish(error)
                stuck.append(post)
            elif condition := self.conditions.pop(rank, None):
                rank.verdict = type(error)(*error.args)
                if self.failed:
                    first = next(iter(self.lost))
                    rank.verdict = PeerLostError(
                        f"rank {first} has failed while rank {rank.index} {condition.doing}",
                        self.lost,
                    )
                rank.wake()
        # Before anybody runs: a rank that catches the error must not meet a call that has failed.
        for post in stuck:
            post.owner.leave(post.channel, post.rank, error)

    def _standings(self) -> dict[int, Standing]:
        standings: dict[int, Standing] = {}
        absent: dict[object, tuple[int, ...]] = {}
        for rank in self.ranks:
            if (post := rank.awaited or self._polling.get(rank)) and not post.is_done:
                needs = _needs(post, absent)
                is_world = post.channel.is_world or post.call.kind == "group"
                standings[rank.index] = Blocked(post.call, needs, is_world)
            elif condition := self.conditions.get(rank):
                standings[rank.index] = Elsewhere(condition.doing, condition.site)
            elif rank.has_returned:
                standings[rank.index] = Returned(rank.last_call)
            elif rank.failure is not None:
                standings[rank.index] = Elsewhere("has failed", rank.failure.site)
        return standings

    def _stop(self, interrupt: BaseException) -> None:
        """Say where each rank was, then unwind them one at a time."""
        scheduler = self.scheduler
        scheduler.engine.is_stopping = True
        running, frames = scheduler.running, scheduler.engine.frames()
        self._polling.clear()
        standings = self._standings()
        for index in set(range(len(self.ranks))) - standings.keys():
            if index in frames:
                doing = "running" if index == running else "ready to run"
                standings[index] = Elsewhere(doing, site_of(frames[index]))
            elif index == running:
                standings[index] = Elsewhere("running", site_of_raise(interrupt.__traceback__))
            else:
                standings[index] = Elsewhere("not started")
        interrupt.add_note(f"The ranks were here:\n{format_standings(standings)}")
        if self.failed and (first := self.failed[0].failure):
            interrupt.add_note(f"Rank {first.rank} had raised {first.summary}")
        for index in sorted(frames, key=lambda index: (index != running, index)):
            if index != scheduler.running:
                scheduler.hand_state_to(index)
            scheduler.engine.unwind(index)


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
