"""Keeps our frames out of the tracebacks that users read, and out of the stack that pdb opens."""

import dis
from itertools import zip_longest
from types import TracebackType

_RAISES = (dis.opmap["RAISE_VARARGS"], dis.opmap["RERAISE"])


def chain_of(error: BaseException) -> list[BaseException]:
    """`error`, then what it was raised from or while handling, and so on."""
    chain = [error]
    while True:
        last = chain[-1]
        earlier = last.__context__ if last.__cause__ is None else last.__cause__
        if earlier is None or any(earlier is link for link in chain):
            return chain
        chain.append(earlier)


def entries_of(traceback: TracebackType | None) -> list[TracebackType]:
    """Outermost first."""
    entries = []
    while traceback is not None:
        entries.append(traceback)
        traceback = traceback.tb_next
    return entries


def drop_our_frames(error: BaseException) -> None:
    """pdb overlooks a module's `__tracebackhide__`, so the frames themselves must go."""
    for link in chain_of(error):
        _drop_from(link)


def is_accident(entry: TracebackType) -> bool:
    """Whether our code failed here without meaning to. Such a frame stays, to show where."""
    return entry.tb_next is None and entry.tb_frame.f_code.co_code[entry.tb_lasti] not in _RAISES


def _drop_from(error: BaseException) -> None:
    kept: list[TracebackType] = []
    dropped = None
    for entry in entries_of(error.__traceback__):
        module = _module_of(entry)
        if _is_ours(module) or (dropped is not None and module == "contextlib"):
            dropped = entry
        else:
            dropped = None
            kept.append(entry)
    if dropped is not None and not isinstance(error, SyntaxError):
        # Left with only its own frames, as after a LeakError, pytest would show them all.
        is_outside_test = bool(kept) and _module_of(kept[-1]).startswith(("_pytest.", "pluggy."))
        if is_outside_test or is_accident(dropped):
            kept.append(dropped)
    for entry, following in zip_longest(kept, kept[1:]):
        if entry.tb_next is not following:
            entry.tb_next = following
    # A frozen dataclass would refuse the assignment.
    BaseException.with_traceback(error, kept[0] if kept else None)


def _module_of(entry: TracebackType) -> str:
    return str(entry.tb_frame.f_globals.get("__name__"))


def _is_ours(module: str) -> bool:
    """The conformance checks are tests: their lines say what a backend got wrong."""
    return module.startswith(("collectives.", "fakehccl.")) and ".conformance" not in module
