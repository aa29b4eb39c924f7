"""The plugin that each rank's pytest gets. It keeps the ranks on one test, and merges reports."""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Generator, Iterable
from typing import Any

import pytest
from _pytest.runner import runtestprotocol

from collectives._diagnostics.deadlock import Failed
from collectives.errors import CollectiveError
from fakehccl.adapters.mpi4py import session
from fakehccl.adapters.mpi4py.comms.state import define
from fakehccl.pytest_plugin import marker, options
from fakehccl.pytest_plugin.mpi.reports import PhaseOutcome, merge
from fakehccl.pytest_plugin.mpi4py.coordinator import gather
from fakehccl.pytest_plugin.mpi4py.world import new_world
from fakehccl.pytest_plugin.sections import add_section

__tracebackhide__ = True

_NPROCS = "_nprocs"
_DEFAULT_NPROCS = 3  # mpi-pytest's


class Lockstep:
    is_emulated_rank = True

    def __init__(self) -> None:
        session.stale_ranks.clear()  # only plugins were loaded before this rank began
        self._session = owner = session.current()
        owner.fail = None
        self._rank, self._size = owner.rank, len(owner.members)
        self._has_skipped = self._has_any_skipped = self._has_parallel_tests = False
        self._subtest_failure: tuple[pytest.TestReport, pytest.CallInfo[None]] | None = None
        self._collection_errors: list[pytest.CollectReport] = []

    def _gather(
        self, phase: str, value: Any = None, failed: Failed | None = None, details: Any = None
    ) -> Any:
        try:
            return self._session.ask("extend", gather, phase, value, failed, details)
        except CollectiveError as error:
            pytest.exit(f"a rank has left the session: {error}", pytest.ExitCode.TESTS_FAILED)

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        config.addinivalue_line("markers", "parallel(nprocs): run on this many emulated MPI ranks")
        config.option.with_mpi = not getattr(config.option, "only_mpi", False)  # for pytest-mpi
        if self._rank:  # the first rank writes the files
            config.option.xmlpath = None
            if config.option.basetemp:
                config.option.basetemp = f"{config.option.basetemp}-rank{self._rank}"

    def pytest_report_header(self) -> str:
        return f"fakehccl: {self._size} emulated MPI ranks"

    @pytest.hookimpl(trylast=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        counts = _counts(metafunc.definition)
        if len(counts) > 1 and _NPROCS not in metafunc.fixturenames:  # mpi-pytest may have done it
            metafunc.fixturenames.append(_NPROCS)
            metafunc.parametrize(_NPROCS, counts, ids=[f"nprocs={count}" for count in counts])

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._has_parallel_tests |= item.get_closest_marker("parallel") is not None

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._collection_errors.append(report)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, Any, Any]:
        result = yield
        # It has added its markers. From here on it would start mpiexec, or refuse smaller worlds.
        if plugin := session.config.pluginmanager.get_plugin("mpi-pytest"):
            session.config.pluginmanager.unregister(plugin)
        # Ids may hold the rank, so only the functions are compared.
        names = [item.nodeid.partition("[")[0] for item in session.items]
        errors = [f"{each.nodeid}:\n{each.longreprtext}" for each in self._collection_errors]
        failed = Failed(self._rank, "an error in collection", ("<unknown>", 0)) if errors else None
        found, _ = self._gather("collection", (names, errors), failed)
        for rank, (theirs, their_errors) in enumerate(found):
            if their_errors and not found[0][1]:
                raise pytest.UsageError(f"rank {rank} could not collect {their_errors[0]}")
            if theirs != found[0][0] and not found[0][1]:
                odd = sorted(set(theirs) ^ set(found[0][0])) or ["their order or their cases"]
                raise pytest.UsageError(f"ranks 0 and {rank} collected different tests: {odd[0]}")
        return result

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        asked = None if marker.is_marked(item) else options.search(item.config)
        self._gather("start", details=asked and (*asked, "buffering" in self._session.waived))
        if nextitem is not None and self._world_size(nextitem) != self._world_size(item):
            nextitem = None  # tear down every fixture, since each was made for this world
        is_repeated = True
        while is_repeated:
            with pytest.MonkeyPatch.context() as patch:
                self._shrink_world(item, patch)
                reports = runtestprotocol(item, log=False, nextitem=nextitem)
            has_failed = any(report.failed for report in reports)
            _, (is_repeated, notes) = self._gather("end", details=has_failed)
        for note in notes:
            if has_failed:
                add_section(next(report for report in reports if report.failed), "Messages", note)
            elif asked:
                options.searches(item.config).append(f"{item.nodeid}: {note}")
            else:
                line = (item.location[1] or 0) + 1  # shown past the filters, as the test is over
                warnings.showwarning(RuntimeWarning(note), RuntimeWarning, str(item.path), line)
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def _world_size(self, item: pytest.Item) -> int:
        """As under mpi-pytest, an unmarked test is serial in a suite that has `parallel` tests."""
        is_serial = self._has_parallel_tests and item.get_closest_marker("mpi") is None
        return _count(item) or (1 if is_serial else self._size)

    def _shrink_world(self, item: pytest.Item, patch: pytest.MonkeyPatch) -> None:
        """A `parallel` test sees a COMM_WORLD of the first ranks."""
        owner, count = self._session, self._world_size(item)
        if self._rank < count < self._size:
            patch.setitem(owner.comms, "COMM_WORLD", None)
            define(owner, "COMM_WORLD", owner.members[:count])

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        count = 1 if marker.is_marked(item) else self._world_size(item)
        if count > self._size:
            pytest.fail(f"this test needs {count} ranks; pass --emulate-mpi {count}", pytrace=False)
        if self._rank >= count:
            pytest.skip("the test runs on fewer ranks")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        if self._has_skipped:
            pytest.skip("this rank has skipped the test")
        if self._has_any_skipped or marker.is_marked(item) or not item.get_closest_marker("mpi"):
            return (yield)
        with new_world(self._session):
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if _is_subtest():
            if call.excinfo is not None and report.failed:
                self._subtest_failure = self._subtest_failure or (report, call)
            return report
        own = report
        if self._subtest_failure is not None and not report.failed:
            own, call = self._subtest_failure
        self._subtest_failure = None
        if call.when == "setup":
            self._has_skipped = report.skipped
        is_idle = self._has_skipped and self._rank >= self._world_size(item)
        failed = (
            None if call.excinfo is None or is_idle else Failed.of(self._rank, call.excinfo.value)
        )
        outcome = PhaseOutcome.of(item.config, self._rank, own, call)
        outcomes, leak = self._gather(report.when, outcome, failed)
        self._has_any_skipped = any(each.is_skip for each in outcomes)
        merge(item.config, report, outcomes, None)
        if leak is not None and report.passed:
            report.outcome, report.longrepr = "failed", f"LeakError: {leak}"
        if report.failed and (check := re.search(r"pass --waive (\S+)", report.longreprtext)):
            add_section(report, "--emulate-mpi", f"Here the option is --fakehccl-waive {check[1]}.")
        return report


def _is_subtest() -> bool:
    """Ranks may run different subtests, so only the reports on whole phases are merged."""
    frame: Any = sys._getframe(2)
    while frame.f_globals["__name__"].startswith("pluggy"):
        frame = frame.f_back
    return bool(frame.f_code.co_name != "call_and_report")


def _counts(node: pytest.Item) -> list[int]:
    mark = node.get_closest_marker("parallel")
    if mark is None:
        return []
    given = mark.args[0] if mark.args else mark.kwargs.get("nprocs", _DEFAULT_NPROCS)
    counts = list(given) if isinstance(given, Iterable) else [given]
    if not counts or not all(isinstance(count, int) and count > 0 for count in counts):
        pytest.fail(
            f"{node.name}: parallel was given {given!r}; use whole numbers from 1", pytrace=False
        )
    return counts


def _count(item: pytest.Item) -> int | None:
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return params.get(_NPROCS) or next(iter(_counts(item)), None)
