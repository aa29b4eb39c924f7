"""The ways to give each rank a stack of its own. Who runs next is the scheduler's choice."""

from __future__ import annotations

import contextvars
import ctypes
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import FrameType

import numpy as np

__tracebackhide__ = True

MOST_THREADS = 4096

# How long an interrupted run waits for a rank that is stuck outside Python.
_SECONDS_TO_UNWIND = 2.0


class Stopped(BaseException):
    """Unwinds a rank of an interrupted run. `except Exception` does not hold it up."""


class Engine(ABC):
    """Runs `body(rank)` for each rank, asking `advance()` who is next whenever one stops."""

    def __init__(self, size: int, body: Callable[[int], None], advance: Callable[[], int | None]):
        self._size = size
        self._body = body
        self._advance = advance
        self._context = contextvars.copy_context()
        self.is_stopping = False

    @abstractmethod
    def run(self) -> None:
        """Return when `advance()` gives None."""

    @abstractmethod
    def suspend(self, rank: int) -> None:
        """Called by the running rank; returns when it is chosen again."""

    @abstractmethod
    def is_on_stack_of(self, rank: int) -> bool: ...

    @abstractmethod
    def frames(self) -> dict[int, FrameType]:
        """The innermost frame of each rank that has started and not ended."""

    @abstractmethod
    def unwind(self, rank: int) -> None:
        """Raise `Stopped` in a rank that has started, and let it end. Set `is_stopping` first."""


class ThreadEngine(Engine):
    """A thread for each rank. Each sleeps on a lock of its own, which its predecessor releases."""

    def run(self) -> None:
        self._threads: dict[int, threading.Thread] = {}
        self._batons: dict[int, threading.Lock] = {}
        self._errstate = np.geterr()  # a thread-local before numpy 2
        self._all_done = threading.Event()
        self._broken: BaseException | None = None
        self._pass_on()
        self._all_done.wait()
        if self._broken is not None:
            raise self._broken
        for thread in self._threads.values():
            thread.join()

    def _pass_on(self, running: int | None = None) -> bool:
        """Wake whoever is next. False if that is the rank already running."""
        rank = self._advance()
        if rank is None:
            self._all_done.set()
        elif rank == running:
            return False
        elif rank in self._batons:
            self._batons[rank].release()
        else:
            self._start(rank)
        return True

    def _start(self, rank: int) -> None:
        self._batons[rank] = threading.Lock()
        self._batons[rank].acquire()
        thread = threading.Thread(
            target=self._context.copy().run,
            args=(self._main, rank),
            name=f"rank {rank}",
            daemon=True,
        )
        self._threads[rank] = thread
        try:
            thread.start()
        except RuntimeError as error:
            del self._threads[rank]
            error.add_note(f"The system gave no thread for rank {rank}; use engine='greenlet'.")
            self._broken = error
            self._all_done.set()

    def _main(self, rank: int) -> None:
        try:
            np.seterr(**self._errstate)
            self._body(rank)
            if not self.is_stopping:
                self._pass_on()
        except Stopped:
            pass
        except BaseException as error:  # an interrupt, which ends the whole run
            self._broken = error
            self._all_done.set()

    def suspend(self, rank: int) -> None:
        if not self.is_stopping and self._pass_on(rank):
            self._batons[rank].acquire()
        if self.is_stopping:
            raise Stopped

    def is_on_stack_of(self, rank: int) -> bool:
        return self._threads[rank].ident == threading.get_ident()

    def frames(self) -> dict[int, FrameType]:
        frames = sys._current_frames()
        threads = list(self._threads.items())
        return {rank: frames[t.ident] for rank, t in threads if t.is_alive() and t.ident in frames}

    def unwind(self, rank: int) -> None:
        thread, baton = self._threads[rank], self._batons[rank]
        if baton.locked():
            baton.release()
        thread.join(_SECONDS_TO_UNWIND / 10)
        if thread.is_alive():  # it is not in a call, so it must be interrupted
            ident = ctypes.c_ulong(thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(Stopped))
            thread.join(_SECONDS_TO_UNWIND)


class GreenletEngine(Engine):
    """A greenlet for each rank. All switches go through the caller's, so that stacks stay flat."""

    def run(self) -> None:
        from greenlet import getcurrent, greenlet

        self._getcurrent = getcurrent
        self._hub = getcurrent()
        self._greenlets: dict[int, greenlet] = {}
        greenlets, advance = self._greenlets, self._advance
        with np.errstate(**np.geterr()):  # before numpy 2, ranks share the caller's
            while (rank := advance()) is not None:
                if rank in greenlets:
                    greenlets[rank].switch()
                else:
                    greenlets[rank] = greenlet(self._body)
                    greenlets[rank].gr_context = self._context.copy()
                    greenlets[rank].switch(rank)

    def suspend(self, rank: int) -> None:
        if self.is_stopping:
            raise Stopped
        self._hub.switch()

    def is_on_stack_of(self, rank: int) -> bool:
        return self._greenlets[rank] is self._getcurrent()

    def frames(self) -> dict[int, FrameType]:
        return {rank: g.gr_frame for rank, g in self._greenlets.items() if g.gr_frame is not None}

    def unwind(self, rank: int) -> None:
        try:
            self._greenlets[rank].throw(Stopped)
        except Stopped:
            return


class InlineEngine(Engine):
    """For a world of one rank, which is whoever calls: there is nobody to switch to."""

    def run(self) -> None:
        raise NotImplementedError("the caller is the rank")

    def suspend(self, rank: int) -> None:
        self._advance()

    def is_on_stack_of(self, rank: int) -> bool:
        return True

    def frames(self) -> dict[int, FrameType]:
        return {}

    def unwind(self, rank: int) -> None:
        pass


ENGINES: dict[str, type[Engine]] = {"thread": ThreadEngine, "greenlet": GreenletEngine}
