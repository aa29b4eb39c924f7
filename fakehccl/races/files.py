"""Stand-ins for the functions that touch files. Each takes the real one as its first argument.

An audit hook would see more, but it can never be removed, and would slow every later `id()` and
frame lookup in the process, and so every call of a rank. Nor does it see a `stat` or a result.
"""

from __future__ import annotations

import fcntl
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from fakehccl.races import paths
from fakehccl.races.accesses import Kind
from fakehccl.races.reporters import Reporter, current, is_muted, user_stack
from fakehccl.runtime.rank import current_rank

__tracebackhide__ = True

Real = Callable[..., Any]

_closers: dict[int, Callable[[], object]] = {}
"""By descriptor, for what `os.open` has opened for writing."""

_being_written: WeakKeyDictionary[Any, object] = WeakKeyDictionary()
"""Each file's rank, where ranks share the process."""


def finish() -> None:
    """The rank's program has ended. What it has left open counts as it would be at exit."""
    if report := current():
        for file, rank in list(_being_written.items()):
            if rank is current_rank.get():
                del _being_written[file]
                with suppress(OSError, ValueError):  # it is closed
                    file.flush()
        report("finish")


def open_file(
    report: Reporter, real: Real, file: Any, mode: Any = "r", *args: Any, **options: Any
) -> Any:
    if type(file) is int:
        opened, closer = real(file, mode, *args, **options), _closers.pop(file, None)
    else:
        path = paths.watched(file) if isinstance(mode, str) and not options.get("opener") else None
        call = partial(real, file, mode, *args, **options)
        if path is None:
            return call()
        opened, closer = _open(report, call, path, _kind_of_mode(mode), is_exclusive="x" in mode)
    if closer is not None:
        _being_written[opened] = current_rank.get()
        # However a file is closed, its lowest layer flushes last, and that does nothing else.
        buffer: Any = getattr(opened, "buffer", opened)
        if (raw := getattr(buffer, "raw", None)) is not None:
            raw.flush = closer
        elif type(buffer).__name__ == "FileIO":
            buffer.flush = closer
    return opened


def open_descriptor(
    report: Reporter, real: Real, path: Any, flags: Any, *args: Any, **options: Any
) -> Any:
    name = paths.watched(path, options.get("dir_fd"))
    call = partial(real, path, flags, *args, **options)
    if name is None or not isinstance(flags, int):
        return call()
    descriptor, closer = _open(
        report, call, name, _kind_of_flags(flags), is_exclusive=bool(flags & os.O_EXCL)
    )
    _closers.pop(descriptor, None)
    if closer is not None:
        _closers[descriptor] = closer
    return descriptor


def close_descriptor(report: Reporter, real: Real, fd: int) -> None:
    closer = _closers.pop(fd, None)
    real(fd)
    if closer is not None:
        closer()


def _open(
    report: Reporter, call: Real, path: str, kind: Kind, *, is_exclusive: bool
) -> tuple[Any, Callable[[], object] | None]:
    """What `call` gives, and what to call when that is closed."""
    if not _may_be_plain_file(path):
        return call(), None
    stack = user_stack()
    if kind is not Kind.READ:
        report("write", kind, path, stack, is_exclusive)
    try:
        opened = call()
    except Exception:
        if not os.path.lexists(path):
            report("miss", kind, path, stack)
        raise
    if kind is Kind.READ:
        try:
            report("read", path, stack)
        except BaseException:
            os.close(opened) if type(opened) is int else getattr(opened, "close", int)()
            raise
    return opened, partial(report, "close", path) if kind is Kind.WRITE else None


def _may_be_plain_file(path: str) -> bool:
    try:
        return stat.S_ISREG(os.lstat(path).st_mode)
    except OSError:
        return True


def _kind_of_mode(mode: str) -> Kind:
    if "w" in mode or "x" in mode:
        return Kind.WRITE
    return Kind.APPEND if "a" in mode else Kind.UPDATE if "+" in mode else Kind.READ


def _kind_of_flags(flags: int) -> Kind:
    if flags & (os.O_TRUNC | os.O_EXCL):
        return Kind.WRITE
    if flags & (os.O_APPEND | os.O_CREAT):  # to create it if need be, as `touch` does, is as safe
        return Kind.APPEND
    return Kind.UPDATE if flags & (os.O_WRONLY | os.O_RDWR) else Kind.READ


def open_text(
    report: Reporter, real: Real, path: Any, mode: str = "r", *args: Any, **options: Any
) -> Any:
    """For numpy's opener of text files, which has its own reference to `open`."""
    if "r" not in mode:
        return open_file(report, real, path, mode, *args, **options)
    return whole_access(Kind.READ, 0, "path", report, real, path, mode, *args, **options)


def open_writer(report: Reporter, real: Real, path: Any) -> Any:
    """For the context manager with which `torch.save` writes."""
    if (name := paths.watched(path)) is None:
        return real(path)
    writer, closer = _open(
        report, partial(_muted(real), path), name, Kind.WRITE, is_exclusive=False
    )

    @contextmanager
    def writing() -> Iterator[Any]:
        with writer as opened:
            yield opened
        if closer is not None:
            closer()

    return writing()


def _muted(real: Real) -> Real:
    def call(*args: Any, **options: Any) -> Any:
        token = is_muted.set(True)
        try:
            return real(*args, **options)
        finally:
            is_muted.reset(token)

    return call


def whole_access(
    kind: Kind,
    position: int,
    name: str,
    report: Reporter,
    real: Real,
    /,
    *args: Any,
    **options: Any,
) -> Any:
    """For a library's function that reads or writes a file without Python's `open`."""
    path = paths.watched(args[position] if len(args) > position else options.get(name))
    if path is None:
        return real(*args, **options)
    call = partial(_muted(real), *args, **options)
    result, closer = _open(report, call, path, kind, is_exclusive=False)
    if closer is not None:
        closer()
    return result


def make_folder(report: Reporter, real: Real, path: Any, *args: Any, **options: Any) -> None:
    name = paths.watched(path, options.get("dir_fd"))
    if name is not None:
        report("make_folder", name, stack := user_stack())
    real(path, *args, **options)
    if name is not None:  # a loop may use the folder as a lock
        report("look", name, stack, False)


def remove(report: Reporter, real: Real, path: Any, **options: Any) -> None:
    if (name := _entry(path, options.get("dir_fd"))) is not None:
        report("remove", name, user_stack())
    real(path, **options)


def remove_folder(report: Reporter, real: Real, path: Any, **options: Any) -> None:
    name = _entry(path, options.get("dir_fd"))
    real(path, **options)  # first, as programs try it on folders that others still use
    if name is not None:
        report("note_removal", name, user_stack())


def rename(report: Reporter, real: Real, src: Any, dst: Any, **options: Any) -> None:
    names = _entry(src, options.get("src_dir_fd")), _entry(dst, options.get("dst_dir_fd"))
    if any(names):
        report("rename", *names, user_stack())
    real(src, dst, **options)


def link(report: Reporter, real: Real, src: Any, dst: Any, *args: Any, **options: Any) -> None:
    """A link appears whole, as a renamed file does."""
    if (name := _entry(dst, options.get("dir_fd", options.get("dst_dir_fd")))) is not None:
        report("rename", None, name, user_stack())
    real(src, dst, *args, **options)


def _entry(path: Any, folder_descriptor: int | None) -> str | None:
    """The name of a link itself, and not of what it leads to."""
    if not isinstance(path, str | bytes | os.PathLike):
        return None
    folder, name = os.path.split(os.fsdecode(path).rstrip(os.sep))
    found = paths.watched(folder or os.curdir, folder_descriptor)
    return found and paths.watched(path, folder_descriptor) and os.path.join(found, name)


def look(
    is_listing: bool, report: Reporter, real: Real, path: Any = ".", *args: Any, **options: Any
) -> Any:
    try:
        return real(path, *args, **options)
    finally:
        if (name := paths.watched(path, options.get("dir_fd"))) is not None:
            report("look", name, user_stack(), is_listing)


def lock(report: Reporter, real: Real, file: Any, operation: int, *args: Any) -> None:
    name = paths.of_descriptor(file if isinstance(file, int) else file.fileno())
    if operation & fcntl.LOCK_UN:
        report("unlock", name)
    real(file, operation, *args)
    if not operation & fcntl.LOCK_UN:
        report("lock", name)
