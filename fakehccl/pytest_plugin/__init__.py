"""Runs tests that are marked `ranks` on emulated ranks, or on MPI under `--with-mpi`.

pytest imports this in every project that has the package installed. So it loads nothing heavy,
and the hooks that run tests are registered only once a test needs them.
"""

import sys
from collections.abc import Generator
from contextlib import ExitStack
from typing import Any

import pytest

from fakehccl.jobs import tracebacks
from fakehccl.pytest_plugin import marker, options, seeding, whole_session
from fakehccl.pytest_plugin.fixtures import PER_RANK_FIXTURES, comm, hccl, torch_distributed

__all__ = ["comm", "hccl", "torch_distributed"]

pytest_addoption = options.add_options
pytest_generate_tests = marker.parametrize


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> None:
    options.keep_with_mpi(early_config, parser, args)
    plugins = early_config.invocation_params.plugins or ()
    is_rank = any(hasattr(plugin, "is_emulated_rank") for plugin in plugins)
    if early_config.known_args_namespace.emulate_mpi and not is_rank:
        from fakehccl.pytest_plugin.mpi4py.launch import run_session

        raise SystemExit(run_session(early_config, early_config.invocation_params.args))
    stack = ExitStack()
    early_config.add_cleanup(stack.close)
    stack.enter_context(seeding.noting_origins())
    whole_session.serve(early_config, stack)
    if options.uses_mpi(early_config):
        from fakehccl.pytest_plugin.mpi.collection import notify_peers_of_exit

        stack.callback(notify_peers_of_exit, early_config)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", marker.HELP)
    options.check(config)
    if options.uses_mpi(config):
        from fakehccl.pytest_plugin.mpi.collection import Collection

        config.pluginmanager.register(Collection(config), "fakehccl-collection")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    if not report.failed or "mpi4py" not in sys.modules or options.uses_mpi(collector.config):
        return report
    from fakehccl.pytest_plugin.mpi4py.fallback import collect_again

    return collect_again(collector, report)


def pytest_collection_finish(session: pytest.Session) -> None:
    seeding.note_numpys_origin()
    marker.undo_skips_by_name(session.items)
    if any(map(_needs_ranks, session.items)):
        session.config.pluginmanager.import_plugin("fakehccl.pytest_plugin.hooks")
    if session.config.getoption("usepdb", False):
        session.config.pluginmanager.import_plugin("fakehccl.pytest_plugin.debugging")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> None:
    is_in_use = "collectives.communicator" in sys.modules
    if is_in_use and call.excinfo is not None and not item.config.getoption("fulltrace"):
        tracebacks.drop_our_frames(call.excinfo.value)


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if lines := options.searches(config):
        terminalreporter.section("searches")
        terminalreporter.write_line("\n".join(lines))


def _needs_ranks(item: pytest.Item) -> bool:
    """Whether a test has the marker, or uses our `comm` without it and must get an error."""
    if marker.is_marked(item):
        return True
    known = item._fixtureinfo.name2fixturedefs if isinstance(item, pytest.Function) else {}
    return any(
        known[name][-1].func.__module__.startswith(__name__)
        for name in PER_RANK_FIXTURES & known.keys()
    )
