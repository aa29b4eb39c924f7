"""Sees to it that no process outlives a job."""

import ctypes
import os
import signal
import sys
from contextlib import suppress

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SECONDS_TO_DIE = 2.0


def stopping_signals() -> list[signal.Signals]:
    """Those that end a job in good order. `nohup` has its way."""
    hears_hangup = signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hears_hangup else [])]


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
