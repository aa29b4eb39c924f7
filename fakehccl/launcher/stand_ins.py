"""Makes the standard library treat an emulated rank, which is a thread, as a process."""

import functools
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from fakehccl.jobs.console import STDERR, STDOUT, Console, text_input, text_output
from fakehccl.jobs.outcome import Stop
from fakehccl.launcher.rank_state import Loggers
from fakehccl.launcher.user_code import UserCode
from fakehccl.runtime.rank import Rank, current_rank

__tracebackhide__ = True

_LONGEST_NAP = 0.1  # a rank can be unwound only between naps


class StandIns:
    """They last as long as the process, for a rank's threads may. Outside ranks they do nothing."""

    def __init__(
        self, console: Console, user_code: UserCode, on_thread: Callable[[int, int], None] | None
    ) -> None:
        """`on_thread(ident, rank)` hears of each thread that belongs to a rank."""
        self.loggers = Loggers()
        self._console, self._user_code, self._on_thread = console, user_code, on_thread
        self._owners: WeakKeyDictionary[threading.Thread, int] = WeakKeyDictionary()
        self._announcing = threading.Lock()
        self._pid = os.getpid()

        sys.stdout = text_output(sys.stdout, functools.partial(self._write, STDOUT))
        sys.stderr = text_output(sys.stderr, functools.partial(self._write, STDERR))
        if sys.stdin is not None:
            sys.stdin = text_input(sys.stdin, lambda size: console.read(self._owner(), size))
        self._start_thread = threading.Thread.start
        threading.Thread.start = functools.partialmethod(_start, self)  # type: ignore[assignment,method-assign]
        self._sleep = _replace(time, "sleep", self.sleep)
        self._exit = _replace(os, "_exit", self.exit)
        self._signal = _replace(signal, "signal", self.signal)
        self._get_logger = _replace(logging, "getLogger", self.get_logger)
        self._set_start_method = _replace(
            multiprocessing, "set_start_method", self.set_start_method
        )

    def enter_rank(self, rank: int) -> None:
        """Called on the rank's thread, before its script."""
        thread = threading.current_thread()
        # New threads inherit this, and Python must wait for them as it would in a process.
        thread._daemonic = False  # type: ignore[attr-defined]
        self._owners[thread] = rank
        self._announce(thread)

    def start_thread(self, thread: threading.Thread) -> None:
        if (owner := self._owner()) is not None:
            self._owners[thread] = owner
        self._start_thread(thread)
        self._announce(thread)

    def _announce(self, thread: threading.Thread) -> None:
        # One rank's thread starts the next one's, so both get here, and the latest owner must win.
        if self._on_thread is not None and thread in self._owners:
            with self._announcing:
                self._on_thread(thread.ident or 0, self._owners[thread])

    def sleep(self, seconds: float, /) -> None:
        """Let the other ranks run meanwhile: this one may be polling for what they will write."""
        if (rank := self._rank()) is not None and seconds >= 0:
            wake_time = time.monotonic() + seconds
            # A library may sleep as often as the clock dictates, and a seed would no longer replay.
            if self._user_code.is_calling():
                rank.world.pause(rank)
            while (seconds := max(wake_time - time.monotonic(), 0)) > _LONGEST_NAP:
                self._sleep(_LONGEST_NAP)
        self._sleep(seconds)

    def exit(self, status: int) -> None:
        if self._rank() is not None:
            raise SystemExit(status)
        self._exit(status)

    def signal(self, signalnum: int, handler: Any) -> Any:
        """Python refuses a handler from any thread but the main one. Keep it, and never call it."""
        if (rank := self._rank()) is None:
            return self._signal(signalnum, handler)
        key = (signal, signal.Signals(signalnum))
        previous, rank.local[key] = rank.local.get(key, signal.SIG_DFL), handler
        return previous

    def get_logger(self, name: str | None = None) -> logging.Logger:
        logger: logging.Logger = self._get_logger(name)
        if self._user_code.is_calling():
            self.loggers.follow(logger)
        return logger

    def set_start_method(self, method: str | None, force: bool = False) -> None:
        """Python allows one call in a process, and so each rank may make one."""
        if (rank := self._rank()) is not None:
            force = force or multiprocessing not in rank.local
            rank.local[multiprocessing] = method
        self._set_start_method(method, force)

    def _write(self, stream: int, data: bytes) -> None:
        try:
            self._console.write(self._owner(), stream, data)
        except BrokenPipeError:
            if self._rank() is None:
                raise
            raise Stop.by_signal(signal.SIGPIPE) from None

    def _owner(self) -> int | None:
        return self._owners.get(threading.current_thread())

    def _rank(self) -> Rank | None:
        """The rank whose own thread this is. A process that it has forked is no rank."""
        rank = current_rank.get()
        is_own = rank is not None and os.getpid() == self._pid and rank.is_caller()
        return rank if is_own else None


def _start(thread: threading.Thread, stand_ins: StandIns) -> None:
    stand_ins.start_thread(thread)


class _StandIn(functools.partial[Any]):
    __name__: str

    def __reduce__(self) -> str:
        """Pickled by name, like the original: `pool.map(time.sleep, ...)` must still work."""
        return self.__name__


def _replace(module: ModuleType, name: str, function: Callable[..., Any]) -> Any:
    """Give back the original."""
    original = getattr(module, name)
    stand_in = functools.update_wrapper(_StandIn(function), original)
    stand_in.__module__ = module.__name__
    setattr(module, name, stand_in)
    return original
