"""`pytest --quick`: the tests that start no process, need no framework and are not slow."""

import sys

import pytest

from tests.support import properties

LEFT_OUT = {
    *("starts_processes", "slow", "launches_mpi", "several_hosts", "mpi4py_suite"),
    *("torch", "mindspore", "paddle"),
}
MOST_EXAMPLES = 15
_STARTS = {"os.fork", "os.forkpty", "os.posix_spawn", "os.system", "subprocess.Popen"}


def is_quick(item):
    """A case with the parameter "process" runs on process ranks, and needs no marker."""
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    if any(isinstance(value, str) and value == "process" for value in values):
        return False
    return LEFT_OUT.isdisjoint(marker.name for marker in item.iter_markers())


class Quick:
    def __init__(self):
        properties.most_examples = MOST_EXAMPLES
        self._is_in_a_test = False
        sys.addaudithook(self._refuse_processes)

    def _refuse_processes(self, event, arguments):
        # On a new machine, matplotlib's first import lists the fonts.
        if event in _STARTS and self._is_in_a_test and arguments[:1] != ("fc-list",):
            pytest.fail("this test starts a process; add @pytest.mark.starts_processes")

    def pytest_collection_modifyitems(self, config, items):
        config.hook.pytest_deselected(items=[item for item in items if not is_quick(item)])
        items[:] = filter(is_quick, items)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self):
        self._is_in_a_test = True
        try:
            return (yield)
        finally:
            self._is_in_a_test = False
