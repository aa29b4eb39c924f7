"""Keeps our frames out of reports, and out of the stack that `--pdb` opens."""

import dis
import sys
from itertools import zip_longest
from types import TracebackType

import pytest

_RAISES = (dis.opmap["RAISE_VARARGS"], dis.opmap["RERAISE"])


@pytest.hookimpl(tryfirst=True)
def drop_our_frames(item: pytest.Item, call: pytest.CallInfo[None]) -> None:
    """pdb overlooks a module's `__tracebackhide__`, so the frames themselves must go."""
    is_in_use = "collectives.communicator" in sys.modules
    if is_in_use and call.excinfo is not None and not item.config.getoption("fulltrace"):
        for error in chain_of(call.excinfo.value):
            _drop_from(error)


def chain_of(error: BaseException) -> list[BaseException]:
    """`error`, then what it was raised from or while handling, and so on."""
    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) is not None:
        if any(earlier is link for link in chain):
            break
        chain.append(earlier)
    return chain


def _drop_from(error: BaseException) -> None:
    kept: list[TracebackType] = []
    dropped = None
    entry = error.__traceback__
    while entry is not None:
        module = _module_of(entry)
        if _is_ours(module) or (dropped is not None and module == "contextlib"):
            dropped = entry
        else:
            dropped = None
            kept.append(entry)
        entry = entry.tb_next
    if dropped is not None:
        # Left with only its own frames, as after a LeakError, pytest would show them all.
        is_outside_test = bool(kept) and _module_of(kept[-1]).startswith(("_pytest.", "pluggy."))
        if is_outside_test or not _is_at_raise(dropped):  # the latter is an accident: show where
            kept.append(dropped)
    for entry, following in zip_longest(kept, kept[1:]):
        if entry.tb_next is not following:
            entry.tb_next = following
    error.__traceback__ = kept[0] if kept else None


def _module_of(entry: TracebackType) -> str:
    return str(entry.tb_frame.f_globals.get("__name__"))


def _is_ours(module: str) -> bool:
    """The conformance checks are tests: their lines say what a backend got wrong."""
    return module.startswith(("collectives.", "fakehccl.")) and ".conformance" not in module


def _is_at_raise(entry: TracebackType) -> bool:
    return entry.tb_frame.f_code.co_code[entry.tb_lasti] in _RAISES


def add_section(report: pytest.TestReport, title: str, text: str) -> None:
    """Append to a failure's own text, which JUnit files and `--show-capture=no` keep."""
    if add := getattr(report.longrepr, "addsection", None):
        add(title, text)
    else:
        report.longrepr = f"{report.longrepr}\n{title}: {text}"
