"""A greenlet for each rank.

A greenlet that waits keeps only the used part of its stack, and a switch needs no system call.
That is what lets one process hold far more ranks than it could have threads. The price is that the
ranks share thread-locals, and that a debugger cannot step over a call.

A rank switches straight to the next, but only one more greenlet, the hub, starts a rank. A
greenlet's stack starts on top of the one that started it, so a long chain of starts would overflow
the C stack. A switch to a greenlet that has ended arrives at the hub too.

The hub is not the caller of `run`: a switch to a thread's main greenlet saves a slightly shorter
stack, whose memory no later switch could reuse. That would waste a tenth of a rank's memory.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from greenlet import getcurrent, greenlet

from collectives._diagnostics.deadlock import Elsewhere
from fakehccl.runtime.engines.base import Engine, Stopped, describe_frames

__tracebackhide__ = True


class GreenletEngine(Engine):
    def run(self, body: Callable[[int], None], advance: Callable[[], int | None]) -> None:
        self._hub, self._advance = greenlet(self._start_ranks), advance
        self._hub.gr_context = contextvars.copy_context()
        self._hub.switch(body, advance)

    def _start_ranks(self, body: Callable[[int], None], advance: Callable[[], int | None]) -> None:
        self._greenlets: dict[int, greenlet] = {}
        greenlets, context = self._greenlets, contextvars.copy_context()

        def main(task: int) -> int | None:
            body(task)
            return None if self.is_stopping else advance()

        with np.errstate(**np.geterr()):  # before numpy 2, ranks share the caller's
            task = advance()
            while task is not None:
                if (stack := greenlets.get(task)) is None:
                    stack = greenlets[task] = greenlet(main)
                    stack.gr_context = context.copy()
                # A rank that raised just before it began to wait may be woken after its end.
                task = advance() if stack.dead else stack.switch(task)

    def suspend(self, task: int) -> None:
        if self.is_stopping:
            raise Stopped
        try:
            following: Any = self._advance()  # None at the end of the run
            stack = self._greenlets.get(following, self._hub)
        except BaseException as error:
            # As from a signal's handler. The next task may have been chosen, so the run must end.
            self._hub.throw(type(error), error, error.__traceback__)
        else:
            stack.switch(following)

    def is_on_stack_of(self, task: int) -> bool:
        return self._greenlets[task] is getcurrent()

    def locate(self, ranks: set[int], running: int | None) -> dict[int, Elsewhere]:
        frames = {rank: g.gr_frame for rank, g in self._greenlets.items() if g.gr_frame is not None}
        return describe_frames(frames, ranks, running)

    def unwind(self, running: int | None, switch_to: Callable[[int], None]) -> None:
        for task, stack in sorted(self._greenlets.items()):
            if not stack.dead:
                switch_to(task)
                with suppress(Stopped):
                    stack.throw(Stopped)
