"""A second process, which no emulated rank can hold up or crash, for `--timeout` and `--trace`."""

import os
import signal
from contextlib import suppress
from typing import NoReturn

import psutil

from collectives.diagnosis import Elsewhere, format_standings
from collectives.sites import format_site, source_text
from fakehccl.launcher.console import Console
from fakehccl.launcher.options import Options
from fakehccl.launcher.outcome import TIMED_OUT, Stop
from fakehccl.launcher.processes import (
    adopt_orphans,
    end_with_parent,
    kill_descendants,
    stopping_signals,
)
from fakehccl.launcher.stacks import Stack, Stacks, whereabouts
from fakehccl.launcher.tracing import TraceLog
from fakehccl.launcher.user_code import UserCode

TIME_IS_UP = signal.SIGUSR2
"""Asks the job to stop and say where its ranks are. It has more to say than its stacks show."""

_SECONDS_TO_STOP = 5.0


def fork_under_watch(options: Options, log: TraceLog | None) -> Stacks:
    """Return in a child, which is to run the job. The parent ends when that has."""
    stacks = Stacks()
    adopt_orphans()
    if child := os.fork():
        _watch(psutil.Process(child), stacks, options, log)
    end_with_parent()
    stacks.offer()
    return stacks


def _watch(job: psutil.Process, stacks: Stacks, options: Options, log: TraceLog | None) -> NoReturn:
    def forward(signum: int, frame: object) -> None:
        with suppress(psutil.NoSuchProcess):
            job.send_signal(signum)

    for signum in stopping_signals():
        signal.signal(signum, forward)
    status = _wait(job, timeout := options.timeout)
    if status is None:
        assert timeout is not None
        found = stacks.take(job.pid)
        job.send_signal(TIME_IS_UP)
        has_reported = _wait(job, _SECONDS_TO_STOP) == TIMED_OUT
        kill_descendants()
        if not has_reported:
            Console().say(f"{Stop.at_timeout(timeout)}{_describe(found, UserCode(options.script))}")
        status = TIMED_OUT
    if log is not None:
        status = log.save(Console(), status)
    os._exit(status)  # the exit handlers that were registered before the fork are the child's


def _wait(job: psutil.Process, seconds: float | None) -> int | None:
    try:
        returncode = int(job.wait(seconds))
    except psutil.TimeoutExpired:
        return None
    return 128 - returncode if returncode < 0 else returncode


def _describe(stacks: list[Stack], user_code: UserCode) -> str:
    standings: dict[int, Elsewhere] = {}
    for rank in {stack.rank for stack in stacks} - {None}:
        own = [stack for stack in stacks if stack.rank == rank]
        if rank is not None:
            standings[rank] = whereabouts(own, user_code) or Elsewhere("has a thread still running")
    is_exiting = not stacks or all(frame.function != "run_emulated" for frame in stacks[0].frames)
    text = ", while Python was exiting" if is_exiting else ""
    if standings:
        text += f"\nThe ranks were here:\n{format_standings(standings)}"
    if script := whereabouts([stack for stack in stacks if stack.rank is None], user_code):
        text += f"\nThe script was at {format_site(script.site)}  {source_text(script.site)}"
    return text
