"""Keeps our frames out of reports, and out of the stack that `--pdb` opens."""

import dis
from itertools import pairwise
from types import TracebackType

import pytest

_PACKAGES = ("collectives", "fakehccl")
_RAISES = (dis.opmap["RAISE_VARARGS"], dis.opmap["RERAISE"])


@pytest.hookimpl(tryfirst=True)
def drop_our_frames(item: pytest.Item, call: pytest.CallInfo[None]) -> None:
    """pdb overlooks a module's `__tracebackhide__`, so the frames themselves must go."""
    if call.excinfo is not None and not item.config.getoption("fulltrace"):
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
    entries = []
    entry = error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    hidden = [_is_ours(entry) for entry in entries]
    if not any(hidden):
        return
    if hidden[-1] and not _is_at_raise(entries[-1]):
        hidden[-1] = False  # not an error that we meant to raise: show where it happened
    kept = [entry for entry, is_hidden in zip(entries, hidden, strict=True) if not is_hidden]
    for entry, following in pairwise([*kept, None]):
        assert entry is not None
        entry.tb_next = following
    error.__traceback__ = kept[0] if kept else None


def _is_ours(entry: TracebackType) -> bool:
    """The conformance checks are tests: their lines say what a backend got wrong."""
    package, _, module = str(entry.tb_frame.f_globals.get("__name__")).partition(".")
    return package in _PACKAGES and module != "" and not module.startswith("conformance")


def _is_at_raise(entry: TracebackType) -> bool:
    return entry.tb_frame.f_code.co_code[entry.tb_lasti] in _RAISES


def add_section(report: pytest.TestReport, title: str, text: str) -> None:
    """Append to a failure's own text, which JUnit files and `--show-capture=no` keep."""
    if add := getattr(report.longrepr, "addsection", None):
        add(title, text)
    else:
        report.longrepr = f"{report.longrepr}\n{title}: {text}"
