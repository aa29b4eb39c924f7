"""Sees to it that no process outlives a job."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SECONDS_TO_DIE = 2.0


def stopping_signals() -> list[signal.Signals]:
    """Those that end a job in good order. `nohup` has its way."""
    hears_hangup = signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hears_hangup else [])]


def handle_in_this_process(
    signals: Sequence[signal.Signals], handler: Callable[[int, object], None]
) -> None:
    """A process forked from this one, such as a pool's worker, gets the earlier handlers."""
    earlier = {signum: signal.signal(signum, handler) for signum in signals}
    forking = threading.local()

    def block() -> None:  # Python drops a signal that reaches a child before `restore` has run
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def restore() -> None:
        for signum in signals:
            if signal.getsignal(signum) is handler:
                signal.signal(signum, earlier[signum])
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)


def adopt_orphans() -> None:
    """Keep descendants whose parents have ended within reach of `kill_descendants`."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def end_with_parent(signum: int = signal.SIGKILL) -> None:
    """Have this process signalled when its parent ends, even if that is killed outright."""
    _prctl(_PR_SET_PDEATHSIG, signum)


def kill_descendants(pid: int | None = None) -> None:
    """Kill all that a process, by default this one, has started."""
    with suppress(psutil.NoSuchProcess):
        descendants = psutil.Process(pid or os.getpid()).children(recursive=True)
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(descendants, timeout=_SECONDS_TO_DIE)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)
