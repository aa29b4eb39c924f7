"""A second process, which no emulated rank can hold up or crash, for `--timeout` and `--trace`."""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import psutil

from collectives._diagnostics.deadlock import Elsewhere, format_standings
from fakehccl.jobs.console import Console
from fakehccl.jobs.outcome import TIMED_OUT, Stop, describe_script
from fakehccl.jobs.processes import (
    adopt_orphans,
    end_with_parent,
    kill_descendants,
    stopping_signals,
)
from fakehccl.jobs.stacks import MOST_STACKS, Stack, Stacks, whereabouts
from fakehccl.launcher.options import Options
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

    def interrupt(signum: int, frame: object) -> None:
        _on_stopping_signals(forward)
        forward(signum, frame)
        raise Stop.by_signal(signum)

    try:
        _on_stopping_signals(interrupt)
        status: int | None = _wait(job, options.timeout)
        _on_stopping_signals(forward)
    except Stop as stop:
        status = _wait(job, _SECONDS_TO_STOP)
        if status is None:
            status = _end_by_force(stop, stacks.take(job.pid), options)
    if status is None:
        found = stacks.take(job.pid)  # first, as the signal simply ends a job that is exiting
        forward(TIME_IS_UP, None)
        if (status := _wait(job, _SECONDS_TO_STOP)) != TIMED_OUT:
            status = _end_by_force(Stop.at_timeout(options.timeout or 0), found, options)
    if log is not None:
        status = log.save(Console(), status)
    os._exit(status)  # the exit handlers that were registered before the fork are the child's


def _on_stopping_signals(handler: Callable[[int, object], None]) -> None:
    for signum in stopping_signals():
        signal.signal(signum, handler)


def _end_by_force(stop: Stop, stacks: list[Stack], options: Options) -> int:
    """For a job that has not been able to report on itself."""
    kill_descendants()
    Console().say(f"{stop}{_describe(stacks, UserCode(options.script))}")
    return stop.status or 1


def _wait(job: psutil.Process, seconds: float | None) -> int | None:
    try:
        returncode = int(job.wait(seconds))
    except psutil.TimeoutExpired:
        return None
    return 128 - returncode if returncode < 0 else returncode


def _describe(stacks: list[Stack], user_code: UserCode) -> str:
    standings: dict[int, Elsewhere] = {}
    for rank in {stack.rank for stack in stacks if stack.rank is not None}:
        own = [stack for stack in stacks if stack.rank == rank]
        standings[rank] = whereabouts(own, user_code) or Elsewhere("has a thread still running")
    text = ""
    if len(stacks) >= MOST_STACKS:
        text = f"; Python shows only its newest {MOST_STACKS} threads"
    elif not stacks or all(frame.function != "run_emulated" for frame in stacks[0].frames):
        text = ", while Python was exiting"
    if standings:
        text += f"\nThe ranks were here:\n{format_standings(standings)}"
    if script := whereabouts([stack for stack in stacks if stack.rank is None], user_code):
        text += f"\n{describe_script(script.site)}"
    return text
