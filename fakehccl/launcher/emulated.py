"""Runs a script on ranks emulated in this process."""

import bdb
import faulthandler
import gc
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from collectives import Communicator
from collectives._diagnostics.callsite import site_of_raise
from collectives._trace.journal import Journal
from fakehccl._run import Emulation
from fakehccl.jobs.console import Console
from fakehccl.jobs.environment import LOOPBACK, free_port, job_variables
from fakehccl.jobs.outcome import (
    SECONDS_AFTER_FAILURE,
    Failure,
    Stop,
    describe_script,
    exit_status,
    format_traceback,
    report,
)
from fakehccl.jobs.processes import (
    adopt_orphans,
    handle_in_this_process,
    kill_descendants,
    stopping_signals,
)
from fakehccl.launcher.frameworks import serving_frameworks
from fakehccl.launcher.launch import Launch, allow_clean_exit
from fakehccl.launcher.options import Options
from fakehccl.launcher.rank_modules import UserModules
from fakehccl.launcher.rank_state import Attributes, Environ, WorkingDirectory
from fakehccl.launcher.stand_ins import StandIns
from fakehccl.launcher.tracing import TraceLog
from fakehccl.launcher.watchdog import TIME_IS_UP, fork_under_watch
from fakehccl.runtime.compute_threads import one_compute_thread, one_thread_variables
from fakehccl.runtime.rank import Rank, current_rank
from fakehccl.runtime.switching import Stopped

__tracebackhide__ = True

# Under --timeout one Ctrl-C arrives twice: from the terminal, and through the watchdog.
_SECONDS_BETWEEN_SIGNALS = 0.5


def run_emulated(options: Options) -> int:
    """Run the job, and give its exit status."""
    on_thread = None
    log = None if options.trace_file is None else TraceLog(options.trace_file, options.size)
    if options.timeout is not None or log is not None:
        on_thread = fork_under_watch(options, log).assign
    adopt_orphans()
    faulthandler.enable(all_threads=False)
    launch = EmulatedLaunch(options, on_thread, log)
    try:
        with one_compute_thread(), serving_frameworks(launch):
            os.environ.update(one_thread_variables())
            return launch.run_once() if options.size is None else launch.run_as_ranks(options.size)
    except (Stop, KeyboardInterrupt) as interrupt:
        return launch.abandon(interrupt)
    finally:
        launch.leave_signals()


class EmulatedLaunch(Launch):
    def __init__(
        self, options: Options, on_thread: Callable[[int, int], None] | None, log: TraceLog | None
    ) -> None:
        super().__init__(options)
        self._watchers = [] if log is None else [Journal(log.add)]
        self._console = Console()
        self._stand_ins = StandIns(self._console, self.user_code, on_thread)
        self._grace: threading.Timer | None = None
        self._last_signal = -_SECONDS_BETWEEN_SIGNALS
        self._signals = [*stopping_signals(), TIME_IS_UP]
        handle_in_this_process(self._signals, self._on_signal)

    def say(self, text: str) -> None:
        self._console.say_once(text)

    def run_once(self) -> int:
        """Run the script as plain `python` would. It may call `start_ranks`."""
        try:
            allow_clean_exit(self.options.script.run)
        except SystemExit as exit:
            if not isinstance(exit.code, int):
                print(exit.code, file=sys.stderr)
            return exit_status(exit)
        except Exception as error:
            sys.stderr.write(format_traceback(error))
            return 1
        return 0

    def run_as_ranks(self, size: int) -> int:
        emulation = self._make_emulation(size)
        master = (LOOPBACK, free_port())
        with tempfile.TemporaryDirectory(prefix="fakehccl-") as folder:
            table_file = self.options.table_file or Path(folder, "rank_table.json")
            if self.options.table_file is None:
                emulation.cluster.table.save(table_file)

            def program(rank: int) -> None:
                os.environ.update(job_variables(rank, emulation.cluster, table_file, master))
                self.options.script.run()

            return self._emulate(emulation, program)

    def start_ranks(self, size: int, body: Callable[[int], object]) -> None:
        if self.size is not None or current_rank.get() is not None:
            super().start_ranks(size, body)

        def program(rank: int) -> None:
            self.options.script.run("__mp_main__")
            body(rank)

        status = self._emulate(self._make_emulation(size), program)
        gc.collect()  # closes what the ranks left open, as the end of a process would
        if status:
            raise SystemExit(status)

    def abandon(self, interrupt: Stop | KeyboardInterrupt) -> int:
        """Report an interrupted job, and leave nothing of it running."""
        self.leave_signals()
        stop = interrupt if isinstance(interrupt, Stop) else Stop.by_signal(signal.SIGINT)
        kill_descendants()
        with suppress(BrokenPipeError):
            if stop.status != 128 + signal.SIGPIPE:
                self._console.say(stop.describe(_whereabouts(interrupt)))
        if threading.active_count() > 1:  # Python would wait for them, or crash on their locks
            os._exit(stop.status or 1)
        return stop.status or 1

    def leave_signals(self) -> None:
        """From here on any of them ends the process, which may yet hang on its way out."""
        for signum in self._signals:
            signal.signal(signum, signal.SIG_DFL)

    def _make_emulation(self, size: int) -> Emulation:
        options = self.options
        emulation = Emulation(size, seed=options.seed, rank_table=options.table, chip=options.chip)
        emulation.watchers += self._watchers
        return emulation

    def _emulate(self, emulation: Emulation, program: Callable[[int], None]) -> int:
        world = emulation.world
        states = [UserModules(self.user_code), Environ(), WorkingDirectory(), Attributes()]
        for state in (*states, self._stand_ins.loggers, *self.states):
            world.scheduler.isolate(state)

        def be_a_rank(comm: Communicator) -> None:
            rank = world.ranks[comm.rank]
            self._stand_ins.enter_rank(rank.index)
            self.run_rank(rank.index, partial(program, rank.index), partial(self._on_error, rank))
            self._console.finish_lines(rank.index)

        try:
            emulation.run(be_a_rank)
        except (Stop, KeyboardInterrupt) as interrupt:
            status = self._report(emulation)
            if isinstance(interrupt, Stop):
                interrupt.status = interrupt.status or status
            raise
        return self._report(emulation)

    def _report(self, emulation: Emulation) -> int:
        if self._grace is not None:
            self._grace.cancel()
            self._grace.join()
            self._grace = None
        # As Python does at exit. Without a pass while the ranks' modules are alive, the collector
        # would later close a file that they left open from the inside out, and lose its buffer.
        gc.collect()
        self._console.finish_lines()
        first = emulation.first_failed()
        if first is None:
            return 0
        ranks = sorted(emulation.world.failed, key=lambda rank: rank is not first)
        failures = [Failure.of(rank.index, rank.error) for rank in ranks if rank.error is not None]
        return report(self._console, failures, emulation.cluster.size, self.seed)

    def _on_error(self, rank: Rank, error: BaseException) -> None:
        if isinstance(error, bdb.BdbQuit):
            raise Stop.by_debugger(rank.index)
        if isinstance(error, Stop | Stopped | KeyboardInterrupt):
            return
        if rank.world.scheduler.engine.is_stopping:
            return
        rank.fail(error)
        if self._grace is None:  # a rank that makes no further call would never notice
            main = threading.main_thread().ident
            self._grace = threading.Timer(
                SECONDS_AFTER_FAILURE, signal.pthread_kill, (main, TIME_IS_UP)
            )
            self._grace.daemon = True
            self._grace.start()

    def _on_signal(self, signum: int, frame: object) -> None:
        previous, self._last_signal = self._last_signal, time.monotonic()
        if self._last_signal - previous < _SECONDS_BETWEEN_SIGNALS:
            return
        if signum == signal.SIGINT:
            raise KeyboardInterrupt
        if signum == TIME_IS_UP and self._grace is not None:
            raise Stop.after_failure()
        if signum == TIME_IS_UP and self.options.timeout is not None:
            raise Stop.at_timeout(self.options.timeout)
        raise Stop.by_signal(signum)


def _whereabouts(interrupt: BaseException) -> str:
    """The emulation's note on its ranks; or, if none were running, the script's own line."""
    notes: list[str] = getattr(interrupt, "__notes__", [])
    return notes[0] if notes else describe_script(site_of_raise(interrupt.__traceback__))
