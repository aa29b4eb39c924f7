"""Writes a file so that a full disk or a kill leaves the earlier one whole."""

import errno
import os
import stat
from collections.abc import Sequence
from contextlib import suppress

Path = str | os.PathLike[str]

# The folder takes no new file, or the name cannot be replaced, as when a container mounts it.
_CANNOT_RENAME = (errno.EACCES, errno.EPERM, errno.EBUSY, errno.EROFS)


def write_file(path: Path, *chunks: bytes) -> None:
    """Write beside `path`, and rename. A link is followed, and the mode and owner are kept.

    Pipes, devices and the standard streams are written to directly. An `OSError` names `path`.
    """
    try:
        if is_stream(path):
            with open(_standard_descriptor(path) or path, "wb") as file:
                file.writelines(chunks)
            return
        target = os.path.realpath(path)
        exists = os.path.exists(target)
        if exists:
            os.close(os.open(target, os.O_WRONLY))  # a rename would pass over a read-only mode
        try:
            _write_and_rename(target, os.stat(target) if exists else None, chunks)
        except OSError as error:
            if not exists or error.errno not in _CANNOT_RENAME:
                raise
            _overwrite(target, chunks)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def is_stream(path: Path) -> bool:
    """Whether `path` is no plain file, or stands for a descriptor that is already open."""
    try:
        found = os.stat(path)
    except FileNotFoundError:
        return not os.path.basename(path)  # `open` then refuses a folder's name
    is_descriptor = os.path.abspath(path).startswith(("/dev/fd/", "/proc/"))
    return is_descriptor or not stat.S_ISREG(found.st_mode) or _standard_stream(found) is not None


def _standard_stream(found: os.stat_result) -> int | None:
    for descriptor in (1, 2):
        with suppress(OSError):  # it may be closed
            if os.path.samestat(found, os.fstat(descriptor)):
                return descriptor
    return None


def _standard_descriptor(path: Path) -> int | None:
    """A duplicate, as opening /dev/stdout anew would empty a file that it is redirected to."""
    descriptor = _standard_stream(os.stat(path))
    return None if descriptor is None else os.dup(descriptor)


def _write_and_rename(target: str, old: os.stat_result | None, chunks: Sequence[bytes]) -> None:
    scratch = os.path.join(os.path.dirname(target), f".fakehccl-{os.urandom(8).hex()}.tmp")
    descriptor = os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if old else 0o666)
    try:
        with open(descriptor, "wb") as file:
            if old is not None:
                for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
                    with suppress(OSError):  # only root may give a file away
                        os.fchown(descriptor, owner, group)
                with suppress(OSError):  # some file systems have no modes
                    os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
            file.writelines(chunks)
            file.flush()
            os.fsync(descriptor)
        os.replace(scratch, target)
    except BaseException:
        with suppress(OSError):
            os.unlink(scratch)
        raise


def _overwrite(target: str, chunks: Sequence[bytes]) -> None:
    """Grow the file first, so that a full disk stops this before any old byte is changed."""
    with open(target, "r+b", buffering=0) as file:
        old_size, size = file.seek(0, os.SEEK_END), sum(map(len, chunks))
        try:
            while file.tell() < size:
                file.write(bytes(min(size - file.tell(), 1 << 20)))
        except OSError:
            file.truncate(old_size)
            raise
    with open(target, "r+b") as file:
        file.writelines(chunks)
        file.truncate()
