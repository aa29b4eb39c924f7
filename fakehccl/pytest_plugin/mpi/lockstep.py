"""Gives every MPI process the same outcome for each phase of each test.

Under mpiexec each process runs its own pytest, and pytest decides what to do next from the outcomes
that it has seen. If a fixture fails on one process only, that process skips the test's body while
the others wait for it in a collective. If an assert fails on one only, `-x` stops that process and
the others hang in the next test. So after each setup, call and teardown, the processes exchange
their reports, and each replaces its own with the same merged one (`reports.merge`). pytest's own
logic then makes the same decisions everywhere: whether to call the test, when to stop, and the exit
status. It also means that the first process has everything it needs to write the only report.

The exchange uses a private communicator (`processes`), since a failed test may leave its own with
unmatched calls. Each message names the test and the phase, so processes that have diverged stop
with an explanation, and do not merge reports of different tests. Subtests are not exchanged, as
ranks may run different ones; the first that fails becomes the outcome of the phase.

A process may never reach the exchange, if it waits for the failed one in a direct mpi4py call. So a
process that has failed starts a timer (`alarm`), which aborts the job if the others do not arrive.
"""

import warnings
from collections.abc import Generator
from contextlib import suppress
from functools import partial
from typing import Any

import pytest

from collectives._diagnostics.format import format_error
from fakehccl.pytest_plugin import hooks, options
from fakehccl.pytest_plugin.marker import job_of
from fakehccl.pytest_plugin.mpi.processes import Leaving, Processes
from fakehccl.pytest_plugin.mpi.reports import PhaseOutcome, merge
from fakehccl.pytest_plugin.mpi.runner import MpiRunner

__tracebackhide__ = True

Hook = Generator[None, None, None]


class MpiLockstep:
    def __init__(self, config: pytest.Config, processes: Processes) -> None:
        self._config = config
        self._processes = processes
        self._ranks: int | None = None
        self._sits_out: list[bool] = []
        self._skipped_sizes: list[int] = []
        self._phase_has_ended = False
        self._failed_subtest: PhaseOutcome | None = None
        self._reason_to_leave = "its session ended"
        self._warnings: list[tuple[str, str, str, int, str]] = []
        make_runner: hooks.MakeRunner = partial(MpiRunner, processes)
        config.stash[hooks.RUNNER] = make_runner

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Hook:
        try:
            self._ranks = None
            with suppress(pytest.fail.Exception):  # another hook reports a bad marker
                if (job := job_of(item)) is not None:
                    self._ranks = job.size
                    self._skip_if_too_few(item, job.size)
            return (yield)
        finally:
            self._phase_has_ended = True

    def _skip_if_too_few(self, item: pytest.Item, ranks: int) -> None:
        if ranks > (size := self._processes.size):
            reason = (
                f"needs {ranks} MPI processes, and this job has {size}; "
                f"run mpiexec -n {ranks} pytest --with-mpi"
            )
            item.add_marker(pytest.mark.skip(reason=reason))
            self._skipped_sizes.append(ranks)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        """pytest hides the reasons for skips, and a job that tested nothing would look right."""
        if sizes := self._skipped_sizes:
            terminalreporter.write_line(
                f"fakehccl: skipped {len(sizes)} of the tests, as this job has too few MPI "
                f"processes; run mpiexec -n {max(sizes)} pytest --with-mpi",
                yellow=True,
            )

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Hook:
        try:
            if self._sits_out[self._processes.rank]:
                pytest.skip("this process skips the test")
            if self._ranks is None and item.get_closest_marker("mpi") and not any(self._sits_out):
                everyone = self._processes.leading(self._processes.size)
                with self._processes.new_world(everyone, waived=options.waived(self._config)):
                    return (yield)
            return (yield)
        finally:
            self._phase_has_ended = True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self) -> Hook:
        try:
            return (yield)
        finally:
            self._phase_has_ended = True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        own = PhaseOutcome.of(self._config, self._processes.rank, report, call)
        if not self._phase_has_ended:  # a subtest, which the other processes need not have
            if report.failed and self._failed_subtest is None:
                self._failed_subtest = own
            return report
        if report.passed and self._failed_subtest is not None:
            own = self._failed_subtest
        self._phase_has_ended, self._failed_subtest = False, None
        topic = f"the {call.when} of {item.nodeid}"
        if report.failed:
            self._processes.alarm.start(f"{item.nodeid}\n{report.longreprtext}")
        outcomes = self._processes.exchange(topic, own)
        merge(self._config, report, outcomes, self._ranks)
        self._sits_out = [outcome.is_skip for outcome in outcomes]
        return report

    def pytest_warning_recorded(self, warning_message: Any, when: str, nodeid: str) -> None:
        if when == "runtest":
            warning = warning_message
            text, category = str(warning.message), warning.category.__name__
            self._warnings.append((text, category, warning.filename, warning.lineno, nodeid))

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._reason_to_leave = format_error(excinfo.value)

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._reason_to_leave = format_error(excinfo.value)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, exitstatus: int) -> None:
        own = Leaving(self._reason_to_leave, int(exitstatus), self._warnings)
        if exitstatus in (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR):
            self._processes.alarm.start(own.reason)
        with suppress(pytest.exit.Exception):  # raised if the others are still running tests
            everyone = self._processes.exchange("the end of the session", own)
            if self._processes.rank == 0:
                self._adopt_warnings(everyone)

    def _adopt_warnings(self, everyone: list[Leaving]) -> None:
        known = set(self._warnings)
        theirs = dict.fromkeys(
            w for leaving in everyone for w in leaving.warnings if w not in known
        )
        for text, name, filename, line, nodeid in theirs:
            message = warnings.WarningMessage(text, type(name, (Warning,), {}), filename, line)
            self._config.hook.pytest_warning_recorded.call_historic(
                kwargs={
                    "warning_message": message,
                    "when": "runtest",
                    "nodeid": nodeid,
                    "location": None,
                }
            )
