"""Runs a command, and measures its time or the memory of all its processes."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil

GLOO_ABORT = "terminate called without an active exception"
"""Real gloo now and then aborts as Python exits, with these words."""

_SECONDS_BETWEEN_SAMPLES = 0.5
_MOST_SECONDS = 900


class Finished(NamedTuple):
    output: str
    seconds: float
    gibibytes: float
    """The peak of the processes' total PSS, in which a page that n of them share counts 1/n."""


def fakehccl_run(size: int) -> list[str]:
    return [sys.executable, "-m", "fakehccl", "run", "-n", str(size)]


def finish(command: Sequence[str], *, samples_memory: bool = False, tries: int = 3) -> Finished:
    """Sampling takes a good part of a core, so a run gives either its time or its memory."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    peak, started = 0, time.perf_counter()
    with (
        tempfile.TemporaryFile("w+") as output,
        subprocess.Popen(command, stdout=output, stderr=output, env=environment) as process,
    ):
        try:
            while samples_memory and process.poll() is None:
                peak = max(peak, _total_pss(process.pid))
                time.sleep(_SECONDS_BETWEEN_SAMPLES)
                if time.perf_counter() - started > _MOST_SECONDS:
                    raise subprocess.TimeoutExpired(command, _MOST_SECONDS)
            process.wait(_MOST_SECONDS)
        finally:
            process.terminate()
        output.seek(0)
        text = output.read()
    if process.returncode and GLOO_ABORT in text and tries > 1:
        return finish(command, samples_memory=samples_memory, tries=tries - 1)
    if process.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{text}")
    return Finished(text, time.perf_counter() - started, peak / 2**30)


def _total_pss(pid: int) -> int:
    """The processes stand still meanwhile: as one ends, the others' shares grow."""
    stopped, total = [], 0
    try:
        with suppress(psutil.Error):
            root = psutil.Process(pid)
            for process in (root, *root.children(recursive=True)):
                with suppress(psutil.Error):
                    process.suspend()
                    stopped.append(process)
        for process in stopped:
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
    finally:
        for process in reversed(stopped):
            with suppress(psutil.Error):
                process.resume()
    return total
