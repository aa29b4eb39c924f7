"""The hooks that replace pytest's one call of a test function with a call on each rank."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, Protocol

import pytest

from collectives.registry import started_by_mpi_launcher
from fakehccl.pytest_plugin import cases, options
from fakehccl.pytest_plugin.body import Body
from fakehccl.pytest_plugin.emulated import EmulatedRunner
from fakehccl.pytest_plugin.fixtures import PerRank
from fakehccl.pytest_plugin.hypothesis import Property
from fakehccl.pytest_plugin.marker import RankSpec, is_marked, is_unittest_case, job_of, seed_of
from fakehccl.pytest_plugin.sections import add_section
from fakehccl.runtime.compute_threads import one_compute_thread

__tracebackhide__ = True


class Runner(Protocol):
    """Runs one test on one backend."""

    def run(self, body: Body) -> Any: ...

    def run_property(self, test: Property) -> None: ...


MakeRunner = Callable[[pytest.Function, RankSpec], Runner]
RUNNER = pytest.StashKey[MakeRunner]()


def pytest_runtest_setup(item: pytest.Item) -> None:
    """Check the marker. This runs after `skipif` is evaluated, and before any fixture."""
    if (job := job_of(item)) and is_unittest_case(item) and isinstance(item, pytest.Function):
        make_runner = item.config.stash.get(RUNNER, EmulatedRunner)
        vars(item)["runtest"] = partial(cases.run_on_ranks, item, job, make_runner)


@pytest.hookimpl(wrapper=True, specname="pytest_runtest_setup")
def pytest_runtest_setup_fixtures(item: pytest.Item) -> Generator[None, None, None]:
    if is_marked(item):
        with one_compute_thread():  # a fixture's arithmetic must give the same bits too
            return (yield)
    yield
    for name, value in getattr(item, "funcargs", {}).items():
        if isinstance(value, PerRank):
            pytest.fail(
                f"{item.name} uses the fixture {name!r}, which needs a number of ranks; "
                "add @pytest.mark.ranks(2), or whichever counts you want",
                pytrace=False,
            )
    return None


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(
    fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
) -> Generator[None, object, object]:
    """Defer a fixture that depends on `comm` until there are ranks to run it."""
    name, fixture = fixturedef.argname, fixturedef.func
    if not any(isinstance(request.getfixturevalue(arg), PerRank) for arg in fixturedef.argnames):
        return (yield)

    def deferred(**kwargs: Any) -> PerRank:
        if fixturedef.scope != "function":
            pytest.fail(
                f"the fixture {name!r} has scope={fixturedef.scope!r} but depends on a rank's "
                "communicator, which lasts for one test; remove its scope",
                pytrace=False,
            )
        return PerRank(name, lambda scope: scope.set_up(name, fixture, kwargs))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fixturedef, "func", deferred)
        return (yield)


@pytest.hookimpl(wrapper=True, trylast=True)  # inside --trace, which must start on a rank
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Generator[None, object, object]:
    job = job_of(pyfuncitem)
    if job is None:
        return (yield)
    runner = pyfuncitem.config.stash.get(RUNNER, EmulatedRunner)(pyfuncitem, job)
    function = pyfuncitem.obj

    def on_ranks(**kwargs: Any) -> Any:
        patch.undo()  # pytest has made its call; the test may look at its own item
        body = Body.of(pyfuncitem, kwargs)
        if hasattr(function, "hypothesis"):
            return runner.run_property(Property(body))
        return runner.run(body)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pyfuncitem, "obj", on_ranks)
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    seed = seed_of(item)
    if report.failed and call.when == "call" and seed is not None:
        add_section(report, "Replay this schedule", _replay_command(item, seed))
    return report


def _replay_command(item: pytest.Item, seed: int) -> str:
    config = item.config
    path = os.path.relpath(item.path, config.invocation_params.dir)
    words = ["pytest", f"--fakehccl-seed={seed}"]
    if chip := config.getoption("fakehccl_chip"):
        words.append(f"--fakehccl-chip={chip}")
    if device := config.getoption("fakehccl_device"):
        words.append(f"--fakehccl-device={device}")
    if engine := config.getoption("fakehccl_engine"):
        words.append(f"--fakehccl-engine={engine}")
    words += [f"--fakehccl-waive={check}" for check in options.waived(config)]
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    return shlex.join([*words, "::".join([path, *classes, item.name])])


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if started_by_mpi_launcher() and not options.uses_mpi(config):
        terminalreporter.write_line(
            "fakehccl: mpiexec started this process, but its ranks were emulated; "
            "add --with-mpi to run them on MPI",
            yellow=True,
        )
