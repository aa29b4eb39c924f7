"""A thread for each rank.

Threads give each rank its own thread-locals, and debuggers can step through them. They are used
only as stacks: all but one sleep, so the operating system never decides the order of the ranks.

There is no scheduling thread, which would double the number of switches. The thread that is about
to sleep asks the scheduler who is next, and wakes that thread itself, or starts it. The caller of
`run` only waits for the end, and so stays free to receive Ctrl-C.
"""

from __future__ import annotations

import contextvars
import ctypes
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

import numpy as np

from collectives._diagnostics.deadlock import Elsewhere
from fakehccl.runtime.engines.base import Engine, Stopped, describe_frames
from fakehccl.runtime.engines.wakeups import CoreChoice, Sleeper, allowed_cores
from fakehccl.runtime.timeouts import SECONDS_TO_UNWIND

__tracebackhide__ = True

# A signal that comes just as a thread begins to wait is handled only when that wait ends.
_SECONDS_BETWEEN_SIGNAL_CHECKS = 0.2


class ThreadEngine(Engine):
    """Each thread sleeps until its predecessor wakes it."""

    def run(self, body: Callable[[int], None], advance: Callable[[], int | None]) -> None:
        self._body, self._advance = body, advance
        self._context = contextvars.copy_context()
        self._threads: dict[int, threading.Thread] = {}
        self._sleepers: dict[int, Sleeper] = {}
        self._cores, self._choice = allowed_cores(), CoreChoice()
        self._errstate = np.geterr()  # a thread-local before numpy 2
        self._all_done = threading.Event()
        self._broken: BaseException | None = None
        self._switching = threading.Lock()
        try:
            self._pass_on()
            while not self._all_done.wait(_SECONDS_BETWEEN_SIGNAL_CHECKS):
                pass
        except BaseException:
            # The caller will swap the ranks' state to unwind them, so a swap under way must end.
            self.is_stopping = True
            if self._switching.acquire(timeout=SECONDS_TO_UNWIND):
                self._switching.release()
            raise
        if self._broken is not None:
            raise self._broken
        for thread in self._threads.values():
            thread.join()

    def _pass_on(self, running: int | None = None) -> bool:
        """Wake whoever is next. False if that is the rank already running, or the run stops."""
        with self._switching:
            if self.is_stopping:
                return False
            rank = self._advance()
        if rank is None:
            self._all_done.set()
        elif rank == running:
            return False
        elif rank in self._sleepers:
            self._sleepers[rank].wake()
        else:
            if running is not None:  # a start is a handshake, which is slow between two cores
                self._sleepers[running].bind()
            self._start(rank)
        return True

    def _start(self, rank: int) -> None:
        self._sleepers[rank] = Sleeper(self._choice)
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
            self._sleepers[rank].attach(self._cores)
            np.seterr(**self._errstate)
            self._body(rank)
            self._pass_on()
        except Stopped:
            pass
        except BaseException as error:  # an interrupt, which ends the whole run
            self._broken = error
            self._all_done.set()
        finally:
            self._sleepers[rank].detach()

    def suspend(self, task: int) -> None:
        if self._pass_on(task):
            self._sleepers[task].sleep()
        if self.is_stopping:
            raise Stopped

    def is_on_stack_of(self, task: int) -> bool:
        return self._threads[task].ident == threading.get_ident()

    def locate(self, ranks: set[int], running: int | None) -> dict[int, Elsewhere]:
        with _without_collection():
            return describe_frames(self._frames(), ranks, running)

    def unwind(self, running: int | None, switch_to: Callable[[int], None]) -> None:
        alive = [rank for rank, thread in list(self._threads.items()) if thread.is_alive()]
        for rank in sorted(alive, key=lambda rank: (rank != running, rank)):
            switch_to(rank)
            self._unwind(rank)

    def _frames(self) -> dict[int, FrameType]:
        frames = sys._current_frames()
        threads = list(self._threads.items())
        return {rank: frames[t.ident] for rank, t in threads if t.is_alive() and t.ident in frames}

    def _unwind(self, rank: int) -> None:
        thread = self._threads[rank]
        self._sleepers[rank].interrupt()
        thread.join(SECONDS_TO_UNWIND / 10)
        if thread.is_alive():  # it is not in a call, so it must be interrupted
            ident = ctypes.c_ulong(thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(Stopped))
            thread.join(SECONDS_TO_UNWIND)


@contextmanager
def _without_collection() -> Iterator[None]:
    """For reading a running thread's frames.

    Python 3.11 may collect garbage while it makes a frame object. If that releases the GIL, the
    thread can leave the frame, and the interpreter crashes.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
