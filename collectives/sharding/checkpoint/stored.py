"""A checkpoint as every format's reader describes it: arrays, each stored as boxes in files."""

import pickle
import struct
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from collectives._calls.arrays import Array
from collectives.sharding.layouts.boxes import (
    Box,
    Boxes,
    box_shape,
    box_size,
    exact_sum,
    format_box,
)
from collectives.sharding.shards import view

__tracebackhide__ = True

# What the libraries raise, and what indexing a structure of the wrong form does.
_SIGNS_OF_DAMAGE = (
    *(zipfile.BadZipFile, pickle.UnpicklingError, struct.error, EOFError),
    *(ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError),
)


class CheckpointError(ValueError):
    """A checkpoint is damaged, or cannot be read or written as asked."""


@dataclass(frozen=True)
class StoredShard:
    """One box of an array.

    `read(box, out)` copies a part of it, counted from its own corner. It returns whether a checksum
    covered that part, and raises if one did not match.
    """

    box: Box
    file: Path
    read: Callable[[Box, Array], bool]


@dataclass(frozen=True)
class StoredArray:
    """An array whose `shards` should hold each of its elements once."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    shards: Sequence[StoredShard]
    # The file that says where the shards are.
    index: Path

    def read(self, box: Box) -> Array:
        """The elements in `box`. Only the files that hold some of them are opened."""
        return self._read(box)[0]

    def verify(self) -> bool:
        """Read every element, a shard at a time. Return whether checksums covered them all."""
        whole = whole_box(self.shape)
        self._check_filled(whole, self._boxes & _as_boxes([whole], len(whole)))
        checked = [self._read(shard.box)[1] for shard in self.shards]
        return all(checked)

    def _read(self, box: Box) -> tuple[Array, bool]:
        overlaps = self._boxes & _as_boxes([box], len(box))
        touched = np.flatnonzero(overlaps.sizes)
        self._check_filled(box, overlaps[touched])
        # Not np.empty, which asks for huge pages: a virtual machine can take several times as long
        # to supply those.
        memory = bytearray(box_size(box) * self.dtype.itemsize)
        result: Array = np.ndarray(box_shape(box), self.dtype, memory)
        is_checked = True
        for number, overlap in zip(touched.tolist(), overlaps[touched], strict=True):
            shard = self.shards[number]
            with reading(shard.file):
                is_checked &= shard.read(
                    relative(overlap, shard.box), np.asarray(view(result, relative(overlap, box)))
                )
        return result, is_checked

    @cached_property
    def _boxes(self) -> Boxes:
        return _as_boxes([shard.box for shard in self.shards], len(self.shape))

    def _check_filled(self, box: Box, parts: Boxes) -> None:
        count, found = len(parts.sizes), exact_sum(parts.sizes)
        if any(np.count_nonzero((parts & parts[[i]]).sizes) > 1 for i in range(count)):
            raise CheckpointError(f"{self.index} gives {self.name!r} shards that overlap")
        if found != box_size(box):
            raise CheckpointError(
                f"{self.index} has only {found} of the {box_size(box)} elements of "
                f"{self.name!r}{format_box(box)}; a shard is missing"
            )


@dataclass(frozen=True)
class Contents:
    """All that a checkpoint has. `skipped` gives the reason for each entry that is not an array."""

    format: str
    arrays: Mapping[str, StoredArray]
    skipped: Mapping[str, str] = field(default_factory=dict)


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Turn whatever goes wrong with `file` inside the block into an error that names it."""
    from safetensors import SafetensorError

    try:
        yield
    except CheckpointError:
        raise
    except FileNotFoundError:
        raise CheckpointError(
            f"{file} is missing; restore it, or load another checkpoint"
        ) from None
    except OSError as error:
        raise CheckpointError(f"{file} cannot be read: {error.strerror or error}") from None
    except (SafetensorError, *_SIGNS_OF_DAMAGE) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise damaged(file, cause) from None


def damaged(file: Path, cause: str) -> CheckpointError:
    """The error for a file that is not as its format says."""
    return CheckpointError(f"{file} is damaged: {cause}; restore it, or load another checkpoint")


def relative(box: Box, outer: Box) -> Box:
    """`box`, counted from the corner of `outer`."""
    pairs = zip(box, outer, strict=True)
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in pairs)


def box_at(start: Sequence[int], shape: Sequence[int]) -> Box:
    """The box of `shape` whose corner is `start`."""
    return tuple(slice(int(a), int(a + n)) for a, n in zip(start, shape, strict=True))


def whole_box(shape: Sequence[int]) -> Box:
    """The box of all of an array."""
    return tuple(slice(0, length) for length in shape)


def file_within(folder: Path, name: str, index: Path) -> Path:
    """The file that `index` names, which may not lie outside the checkpoint's folder."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise damaged(index, f"it names {name!r}, which is outside the checkpoint")
    return folder / name


def _as_boxes(boxes: Sequence[Box], ndim: int) -> Boxes:
    ends = np.array([[(s.start, s.stop) for s in box] for box in boxes], np.int64)
    return Boxes(*ends.reshape(len(boxes), ndim, 2).T)
