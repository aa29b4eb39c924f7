"""The memory that one rank shares with the supervisor, for arrays too large for a message."""

from __future__ import annotations

import bisect
import mmap
import os
import tempfile
import threading
from typing import Any

import numpy as np

from collectives._calls.arrays import Array

LARGEST_IN_MESSAGE = 2**14
"""In bytes. A larger array is quicker to copy through shared memory."""

_MOST_KEPT = 2**25
"""Beyond this many bytes, pages go back to the system when no call is using any."""


def anonymous_file() -> int:
    """A file with no name, so that nothing stays behind however its users end."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("fakehccl")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class SharedMemory:
    """Both ends map one file. The rank alone reserves regions in it, and so grows it."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._map: mmap.mmap | None = None
        self._regions: list[tuple[int, int]] = []
        self._lock = threading.Lock()

    def view(self, offset: int, count: int, dtype: np.dtype[Any]) -> Array:
        known = self._map
        if known is None or len(known) < offset + count * dtype.itemsize:
            known = self._map = mmap.mmap(self._descriptor, 0)  # earlier views keep the old map
        return np.frombuffer(known, dtype, count, offset)

    def reserve(self, size: int) -> int:
        """The offset of a free region."""
        size += -size % mmap.PAGESIZE
        with self._lock:
            offset = 0
            for start, end in self._regions:
                if start - offset >= size:
                    break
                offset = end
            if (length := os.fstat(self._descriptor).st_size) < offset + size:
                os.ftruncate(self._descriptor, max(offset + size, 2 * length))
            bisect.insort(self._regions, (offset, offset + size))
        return offset

    def release(self, offset: int) -> None:
        with self._lock:
            del self._regions[bisect.bisect_left(self._regions, (offset, 0))]
            is_idle = not self._regions and hasattr(mmap, "MADV_REMOVE")
            if is_idle and self._map is not None and len(self._map) > _MOST_KEPT:
                self._map.madvise(mmap.MADV_REMOVE, _MOST_KEPT)

    def close(self) -> None:
        self._map = None
        os.close(self._descriptor)
