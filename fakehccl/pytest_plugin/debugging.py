"""`--pdb` for process ranks: the debugger opens in the process that has the failing frame."""

from collections.abc import Generator
from typing import Any

import pytest

from fakehccl.emulation.processes import PostMortem

_ERROR = pytest.StashKey[BaseException]()


def pytest_configure(config: pytest.Config) -> None:
    PostMortem.is_wanted = True
    config.add_cleanup(lambda: setattr(PostMortem, "is_wanted", False))
    config.add_cleanup(PostMortem.release)


@pytest.hookimpl(wrapper=True)
def pytest_exception_interact(
    node: pytest.Item | pytest.Collector, call: pytest.CallInfo[Any]
) -> Generator[None, None, None]:
    assert call.excinfo is not None
    node.config.stash[_ERROR] = call.excinfo.value
    try:
        return (yield)
    finally:
        del node.config.stash[_ERROR]


def pytest_enter_pdb(config: pytest.Config, pdb: Any) -> None:
    if _ERROR in config.stash and (debug := PostMortem.debugger_for(config.stash[_ERROR])):
        pdb.interaction = lambda frame, traceback: setattr(pdb, "quitting", debug())


def pytest_runtest_logfinish() -> None:
    PostMortem.release()
