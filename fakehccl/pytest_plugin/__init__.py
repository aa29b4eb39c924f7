"""Runs tests that are marked `ranks` on emulated ranks, or on MPI under `--with-mpi`.

pytest imports this in every project that has the package installed. So it loads nothing heavy,
and the hooks that run tests are registered only once a test needs them.
"""

import pytest

from fakehccl.pytest_plugin import marker, options, tracebacks
from fakehccl.pytest_plugin.fixtures import PER_RANK_FIXTURES, comm, hccl, torch_distributed

__all__ = ["comm", "hccl", "torch_distributed"]

pytest_addoption = options.add_options
pytest_generate_tests = marker.parametrize
pytest_runtest_makereport = tracebacks.drop_our_frames


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if options.uses_mpi(early_config):
        from fakehccl.pytest_plugin.mpi.collection import send_regrets

        early_config.add_cleanup(lambda: send_regrets(early_config))


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", marker.HELP)
    options.check(config)
    if options.uses_mpi(config):
        from fakehccl.pytest_plugin.mpi.collection import Joining

        config.pluginmanager.register(Joining(config), "fakehccl-joining")


def pytest_collection_finish(session: pytest.Session) -> None:
    if any(map(_needs_ranks, session.items)):
        session.config.pluginmanager.import_plugin("fakehccl.pytest_plugin.hooks")


def _needs_ranks(item: pytest.Item) -> bool:
    """A test that asks for `comm` without the marker must be told so, unless it has its own."""
    if marker.is_marked(item):
        return True
    known = item._fixtureinfo.name2fixturedefs if isinstance(item, pytest.Function) else {}
    return any(
        known[name][-1].func.__module__.startswith(__name__)
        for name in PER_RANK_FIXTURES & known.keys()
    )
