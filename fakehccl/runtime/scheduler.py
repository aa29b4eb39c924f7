"""Chooses which rank runs. One runs at a time, and it gives way only inside a call."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Callable

from fakehccl.runtime.engines.swap import ProcessState, Swapper
from fakehccl.runtime.switching import Engine

__tracebackhide__ = True


class Scheduler:
    """With no seed, ranks run in the order in which they became ready; with one, at random."""

    def __init__(
        self,
        size: int,
        engine: type[Engine],
        seed: int | None,
        body: Callable[[int], None],
        on_stall: Callable[[], None],
    ) -> None:
        """`on_stall` is called when nobody is ready. The run ends unless it wakes somebody."""
        self.engine = engine(size, body, self._advance)
        self.running: int | None = None
        self._ready = deque(range(size))
        self._shuffler = None if seed is None else random.Random(str(seed))  # -1 is not 1
        self._on_stall = on_stall
        self._swappers: list[Swapper] = []
        self.is_shuffled = seed is not None
        self.wake = self._ready.append

    def adopt_caller(self) -> None:
        """Take whoever calls for the only rank, already running."""
        self.running = self._ready.pop()

    def isolate(self, state: ProcessState) -> None:
        """From now on, give each rank its own `state`. A running rank may call this."""
        swapper = Swapper(state)
        self._swappers.append(swapper)
        if self.running is not None:
            swapper.switch_to(self.running)

    def isolates(self, kind: type[ProcessState]) -> bool:
        return any(isinstance(swapper.state, kind) for swapper in self._swappers)

    def block(self, rank: int) -> None:
        """Let others run until somebody has woken `rank`."""
        self.engine.suspend(rank)

    def give_way(self, rank: int) -> None:
        self._ready.append(rank)
        self.engine.suspend(rank)

    def hand_state_to(self, rank: int | None) -> None:
        self.running = rank
        for swapper in self._swappers:
            swapper.switch_to(rank)

    def _advance(self) -> int | None:
        ready = self._ready
        if not ready:
            self._on_stall()
            if not ready:
                return None
        if self._shuffler is not None:
            # Only random() is promised to give the same values in every Python.
            chosen = int(self._shuffler.random() * len(ready))
            ready[0], ready[chosen] = ready[chosen], ready[0]
        rank = ready.popleft()
        if rank != self.running:
            self.hand_state_to(rank)
        return rank
