"""Finds the line of the user's program that led to a call."""

import linecache
import os
import sys
from contextlib import suppress
from types import CodeType, FrameType, TracebackType

Site = tuple[str, int]
"""A file name and a line number."""

NOWHERE: Site = ("<unknown>", 0)

# Us, and the glue that sits between a framework's frames and the user's.
_LIBRARIES = {
    "collectives",
    "fakehccl",
    "numpy",
    "h5py",
    "mpi4py",
    "_pytest",
    "pluggy",
    "typing_extensions",
}
_STANDARD_LIBRARY = (os.path.dirname(linecache.__file__) + os.sep, "<frozen ")
_WRITTEN_BY_TORCH_COMPILE = ("<eval_with_key>", ":codegen(")

_frameworks: set[str] = set()
_is_library_file: dict[str, bool] = {}
# Python finds a line number by reading through its whole function, which in a long one takes longer
# than a small call. So the sites of the user's direct calls are kept, by bytecode offset. Functions
# can have an offset in common, so an entry also holds the code that it belongs to.
_direct_calls: dict[int, tuple[CodeType, Site]] = {}


def hide_packages(*packages: str) -> None:
    """Look past the frames of these packages too. Each adapter names its framework's."""
    _frameworks.update(packages)
    _is_library_file.clear()
    _direct_calls.clear()


def call_site() -> Site:
    """The innermost line of the user's code on this stack."""
    return site_of(sys._getframe(2))


def site_of(innermost: FrameType) -> Site:
    """The first line of the user's code at or above a frame, or else of a library's."""
    known = _direct_calls.get(innermost.f_lasti)
    if known is not None and known[0] is innermost.f_code:
        return known[1]
    frame: FrameType | None = innermost
    while frame is not None:
        filename = frame.f_code.co_filename
        is_library = _is_library_file.get(filename)
        if is_library is None:
            is_library = _is_library_file[filename] = _is_library(frame)
        if not is_library:
            site = filename, frame.f_lineno
            if frame is innermost:
                _direct_calls[frame.f_lasti] = frame.f_code, site
            return site
        frame = frame.f_back
    return _site_in_library(innermost)


def _site_in_library(innermost: FrameType) -> Site:
    """For a thread that a library has started: its outermost line says most of what it does."""
    chosen = frame = innermost
    while frame.f_back is not None:
        frame = frame.f_back
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in _frameworks:
            chosen = frame
    return chosen.f_code.co_filename, chosen.f_lineno


def site_of_raise(traceback: TracebackType | None) -> Site:
    """The innermost line of the user's code that an exception passed through."""
    site = NOWHERE
    while traceback is not None:
        if not _is_library(traceback.tb_frame):
            site = traceback.tb_frame.f_code.co_filename, traceback.tb_lineno
        traceback = traceback.tb_next
    return site


def _is_library(frame: FrameType) -> bool:
    if any(mark in frame.f_code.co_filename for mark in _WRITTEN_BY_TORCH_COMPILE):
        return True
    module = str(frame.f_globals.get("__name__"))
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names:  # unless it is the user's own `trace.py`, say
        return frame.f_code.co_filename.startswith(_STANDARD_LIBRARY)
    return (package in _LIBRARIES or package in _frameworks) and ".conformance" not in module


def format_site(site: Site) -> str:
    """`train.py:41`, relative to the working directory if the file lies under it."""
    if site == NOWHERE:
        return ""
    filename, line = site
    with suppress(FileNotFoundError):  # a deleted directory must not hide the error being reported
        filename = filename.removeprefix(os.getcwd() + os.sep)
    return f"{filename}:{line}"


def source_text(site: Site) -> str:
    return linecache.getline(*site).strip()
