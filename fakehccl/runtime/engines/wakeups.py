"""Wakes a rank's thread on whichever core is quicker: the one being left, or an idle one.

Only one of a run's threads works at a time, but Linux does not know that, and wakes the next on an
idle core. On some virtual machines that takes several times as long as a small collective. Binding
the sleeping thread to its predecessor's core avoids it, for three system calls, which on other
machines cost more than they save. So a run times its wake-ups, and takes the quicker way.

A thread undoes the binding as it wakes, so none of the user's code runs with it. The choice
changes only how soon a rank resumes, never which rank does.
"""

import ctypes
import os
import sys
import threading
from contextlib import suppress
from time import perf_counter

__tracebackhide__ = True

_WINDOW = 15
"""Wake-ups that are timed for each choice."""
_RETRY = 64
"""Once in this many windows the slower way is tried again, since the machine's load changes."""

_current_core = getattr(ctypes.PyDLL(None), "sched_getcpu", None) if os.name == "posix" else None


def allowed_cores() -> set[int] | None:
    """The calling thread's affinity, or None on a system that has none."""
    return os.sched_getaffinity(0) if sys.platform == "linux" else None


class CoreChoice:
    """Whether a run's next wake-up binds the thread, from the delays of the earlier ones."""

    def __init__(self) -> None:
        self.binds = False
        self._delays: list[float] = []
        self._medians = {False: 0.0, True: 0.0}
        """Of each way's latest window, by `binds`."""
        self._windows = 0

    def record(self, delay: float) -> None:
        delays = self._delays
        delays.append(delay)
        if len(delays) == _WINDOW:
            self._medians[self.binds] = sorted(delays)[_WINDOW // 2]
            delays.clear()
            self._windows += 1
            binding_is_quicker = self._medians[True] < self._medians[False]
            self.binds = binding_is_quicker != (self._windows % _RETRY == 0)


class Sleeper:
    """One thread calls `attach`, `sleep` and `detach`. Any other may call `wake`."""

    __slots__ = ("_choice", "_cores", "_lock", "_thread_id", "_woken_at")

    def __init__(self, choice: CoreChoice) -> None:
        self._choice, self._woken_at = choice, 0.0
        self._lock = threading.Lock()
        self._lock.acquire()
        self._thread_id: int | None = None
        self._cores: set[int] | None = None
        """The thread's own affinity, while it is bound."""

    def attach(self, cores: set[int] | None) -> None:
        """Run on `cores`: a new thread inherits the affinity of the rank that started it.

        Under `SCHED_BATCH`, a woken thread does not preempt its predecessor only to wait for the
        GIL, which would triple the context switches.
        """
        if cores is not None:
            with suppress(OSError):
                os.sched_setaffinity(0, cores)
                self._thread_id = threading.get_native_id()
                if os.sched_getscheduler(0) == os.SCHED_OTHER:
                    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

    def detach(self) -> None:
        """The system may give an ended thread's id to another."""
        self._thread_id = None

    def sleep(self) -> None:
        self._lock.acquire()
        if self._cores is not None:
            cores, self._cores = self._cores, None
            try:  # noqa: SIM105 (`suppress` would slow every switch)
                os.sched_setaffinity(0, cores)
            except OSError:  # those cores have been taken away meanwhile
                pass
        self._choice.record(perf_counter() - self._woken_at)

    def wake(self) -> None:
        self._woken_at = perf_counter()
        if self._choice.binds:
            self.bind()
        self._lock.release()

    def bind(self) -> None:
        """Keep the thread on the caller's core until it next wakes."""
        if self._thread_id is not None and _current_core is not None:
            try:
                cores = os.sched_getaffinity(self._thread_id)
                if len(cores) > 1 and (core := _current_core()) in cores:
                    self._cores = cores
                    os.sched_setaffinity(self._thread_id, (core,))
            except OSError:
                self._thread_id = None

    def interrupt(self) -> None:
        """End the thread's sleep, unless it has been woken already."""
        if self._lock.locked():
            self._lock.release()
