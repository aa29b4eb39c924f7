"""Runs a script under mpiexec, shows what its ranks print, and decides how the job ends."""

import dataclasses
import json
import math
import os
import select
import signal
import socket
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from collectives._diagnostics.deadlock import Elsewhere, format_standings
from collectives.errors import UnsupportedError
from fakehccl.jobs import protocol
from fakehccl.jobs.console import STDERR, Console
from fakehccl.jobs.mpiexec import mpi_command
from fakehccl.jobs.outcome import SECONDS_AFTER_FAILURE, Failure, Stop, report
from fakehccl.jobs.processes import (
    adopt_orphans,
    end_with_parent,
    kill_descendants,
    stopping_signals,
)
from fakehccl.jobs.protocol import Stream
from fakehccl.launcher import mpi_rank
from fakehccl.launcher.keeper import NEXT_STEP, SECONDS_TO_UNWIND
from fakehccl.launcher.mpi_input import InputServer
from fakehccl.launcher.options import Options
from fakehccl.launcher.tracing import TraceLog

_SECONDS_TO_ANSWER = 5.0
_SECONDS_BETWEEN_LOOKS = 0.1


def run_on_mpi(options: Options) -> int:
    """Run the job, and give its exit status."""
    with tempfile.TemporaryDirectory(prefix="fakehccl-") as folder:
        return MpiJob(options, folder).run()


class MpiJob:
    def __init__(self, options: Options, folder: str) -> None:
        assert options.size is not None
        self._options, self._size, self._folder = options, options.size, folder
        self._console = Console()
        self._input = InputServer(self._console, folder)
        self._log = None if options.trace_file is None else TraceLog(options.trace_file, self._size)
        self._unread = b""
        self._messages: defaultdict[tuple[int, Stream], bytearray] = defaultdict(bytearray)
        self._started: set[int] = set()
        self._returned: set[int] = set()
        self._ended: set[int] = set()
        self._failures: dict[int, Failure] = {}
        self._whereabouts: dict[int, Elsewhere | None] = {}
        self._refusal: str | None = None
        self._stop: Stop | None = None
        self._deadline = time.monotonic() + (options.timeout or math.inf)
        self._is_over = False

    def run(self) -> int:
        for signum in stopping_signals():
            signal.signal(signum, lambda signum, _: self._ask_to_stop(Stop.by_signal(signum)))
        self._mpiexec = self._start()
        try:
            self._listen(lambda: self._stop is not None or time.monotonic() > self._deadline)
            standings = {} if self._is_over else self._stop_ranks()
        finally:
            self._clean_up()
        status = self._report(standings)
        return status if self._log is None else self._log.save(self._console, status)

    def _start(self) -> "subprocess.Popen[bytes]":
        options = self._options
        portable = dataclasses.replace(options, table=None)
        command = mpi_command(
            self._size,
            mpi_rank.program(mpi_rank.Orders(portable, socket.gethostname(), self._folder)),
            mpiexec=options.mpiexec,
            hostfile=options.hostfile and _plain_copy(options.hostfile, self._folder),
            flags=options.mpiexec_args,
        )
        adopt_orphans()
        return subprocess.Popen(
            command.argv,
            env=command.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # or Ctrl-C would end it before the ranks say where they are
            preexec_fn=partial(end_with_parent, signal.SIGTERM),
        )

    def _listen(self, is_done: Callable[[], bool], seconds: float = math.inf) -> None:
        assert self._mpiexec.stdout is not None
        output, limit = self._mpiexec.stdout.fileno(), time.monotonic() + seconds
        while not (self._is_over or is_done() or time.monotonic() > limit):
            has_exited = self._mpiexec.poll() is not None
            if not select.select([output], [], [], _SECONDS_BETWEEN_LOOKS)[0]:
                self._is_over = has_exited  # some stray process holds the pipe open
                continue
            data = os.read(output, 2**16)
            self._is_over = not data
            *lines, self._unread = (self._unread + data).split(b"\n")
            for line in lines:
                self._take(line + b"\n")

    def _take(self, line: bytes) -> None:
        piece = protocol.receive(line)
        if piece is None:
            if self._stop is None:  # after that, mpiexec only complains of what we do to it
                self._console.write(None, STDERR, line)
        elif piece.stream in (Stream.STDOUT, Stream.STDERR):
            self._console.write(*piece)
        else:
            text = self._messages[piece.rank, piece.stream]
            text += piece.data
            if b"\n" in piece.data:
                *complete, text[:] = text.split(b"\n")
                for message in complete:
                    self._hear(piece.rank, json.loads(message))

    def _hear(self, rank: int, message: list[Any]) -> None:
        match message:
            case ["started"]:
                self._started.add(rank)
            case ["say", text]:
                self._console.say_once(text)
            case ["called", record] if self._log is not None:
                self._log.add(record)
            case ["input", size]:
                self._input.ask(rank, size)
            case ["quit"]:
                self._ask_to_stop(Stop.by_debugger(rank))
            case ["refused", text]:
                self._refusal = text
            case ["returned"]:
                self._returned.add(rank)
            case ["failed", *fields]:
                failure = Failure(*fields)
                self._fail(failure._replace(site=(failure.site[0], failure.site[1])))
            case ["was", found]:
                self._whereabouts[rank] = found and Elsewhere(found[0], tuple(found[1]))
            case ["ended", returncode]:
                self._ended.add(rank)
                if returncode or not (rank in self._returned or rank in self._failures):
                    self._fail(Failure.of_process(rank, returncode))
                    self._ask_to_stop(Stop.after_crash())

    def _fail(self, failure: Failure) -> None:
        if self._stop is None:  # a later one is our own doing
            self._failures.setdefault(failure.rank, failure)
            self._deadline = min(self._deadline, time.monotonic() + SECONDS_AFTER_FAILURE)

    def _ask_to_stop(self, stop: Stop) -> None:
        self._stop = self._stop or stop

    def _stop_ranks(self) -> dict[int, Elsewhere]:
        """Ask each rank where it is, and only then interrupt them all."""
        timeout = self._options.timeout
        is_late = timeout is not None and not self._failures
        self._ask_to_stop(Stop.at_timeout(timeout or 0) if is_late else Stop.after_failure())
        everybody = set(range(self._size))
        if self._started != everybody or self._refusal:  # the signal would kill a keeper
            return {
                r: Elsewhere("starting" if r in self._started else "not started") for r in everybody
            }
        self._mpiexec.send_signal(NEXT_STEP)
        self._listen(lambda: {*self._whereabouts, *self._ended} == everybody, _SECONDS_TO_ANSWER)
        standings = {rank: self._standing(rank) for rank in everybody}
        self._mpiexec.send_signal(NEXT_STEP)
        self._listen(lambda: self._ended == everybody, SECONDS_TO_UNWIND + _SECONDS_TO_ANSWER)
        return standings

    def _standing(self, rank: int) -> Elsewhere:
        found = self._whereabouts.get(rank)
        if rank in self._failures:
            return Elsewhere("has failed", self._failures[rank].site)
        if rank in self._returned:
            return Elsewhere("exiting", found.site) if found else Elsewhere("returned")
        return found or Elsewhere("starting" if rank in self._whereabouts else "gave no answer")

    def _clean_up(self) -> None:
        if not self._is_over:
            self._mpiexec.terminate()  # only mpiexec can reach the processes on other hosts
        with suppress(subprocess.TimeoutExpired):
            self._mpiexec.wait(_SECONDS_TO_ANSWER)
        if self._mpiexec.returncode != 0 or self._stop is not None:
            kill_descendants()

    def _report(self, standings: dict[int, Elsewhere]) -> int:
        self._console.finish_lines()
        if self._refusal is not None:
            raise UnsupportedError(self._refusal)
        status = 0
        if self._failures:
            failures = sorted(self._failures.values(), key=lambda failure: failure.is_consequence)
            status = report(self._console, failures, self._size, self._options.seed)
        if self._stop is not None:
            table = f"The ranks were here:\n{format_standings(standings)}" if standings else ""
            self._console.say(self._stop.describe(table))
            return self._stop.status or status
        if not status and (self._mpiexec.returncode or len(self._returned) < self._size):
            returncode = self._mpiexec.returncode
            self._console.say(
                f"mpiexec ended with status {returncode} before every rank had finished"
            )
            return (128 - returncode if returncode < 0 else returncode) or 1
        return status


def _plain_copy(hostfile: str, folder: str) -> str:
    """Neither MPI reads a byte-order mark, and Open MPI refuses Windows' line ends."""
    try:
        text = Path(hostfile).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"--hostfile {hostfile} is not UTF-8 text; save it as that") from None
    copy = Path(folder, "hostfile")
    copy.write_text(text, encoding="utf-8")
    return str(copy)
