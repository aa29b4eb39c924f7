"""Our own format. docs/checkpoints.md specifies it.

A save writes its shards into a new folder, and then replaces `checkpoint.json`, which names that
folder. That one rename is the moment at which the checkpoint changes, so a save that stops earlier
has changed nothing. The earlier shards are deleted only afterwards.

A shard is stored as blocks, each a tensor of its own with a checksum, so that a reader can verify
a part without reading the rest. A block is a contiguous run of the shard: saving copies nothing.
"""

import hashlib
import itertools
import json
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from collectives._calls.arrays import Array
from collectives._calls.dtypes import as_dtype
from collectives._files import write_file
from collectives.sharding.checkpoint.files import DTYPES, open_tensors, sync, write_tensors
from collectives.sharding.checkpoint.stored import (
    CheckpointError,
    Contents,
    StoredArray,
    StoredShard,
    box_at,
    damaged,
    file_within,
    reading,
    relative,
    whole_box,
)
from collectives.sharding.checkpoint.writer import ArrayEntry, Writer, sha256
from collectives.sharding.layouts.boxes import Box, box_shape
from collectives.sharding.shards import view

INDEX = "checkpoint.json"
FORMAT, VERSION = "fakehccl", 1
BLOCK_BYTES = 2**20

_FOLDER = re.compile(r"shards-[0-9a-f]{16}")
_MOST_OPEN_FILES = 32

# A rank's checksums for each array that it holds, and the size of its file.
_Receipt = tuple[dict[str, list[str]], int]


class NativeWriter(Writer):
    """Writes each element once. Replicas only hash theirs, so that they can be compared."""

    def __init__(self, path: Path, entries: Mapping[str, ArrayEntry], size: int) -> None:
        super().__init__(path, entries, size)
        for name, entry in entries.items():
            if entry.dtype.name not in (*DTYPES.values(), "complex128"):
                raise CheckpointError(f"{name!r} is {entry.dtype}, whose bits differ by machine")

    def prepare(self) -> str:
        if (self.path / INDEX).exists():
            _check_replaceable(self.path / INDEX)
        folder = f"shards-{os.urandom(8).hex()}"
        (self.path / folder).mkdir(parents=True)
        return folder

    def needs(self, rank: int, name: str) -> bool:
        return bool((self._holders(name)[:, 0] == rank).any())

    def write(self, folder: str, rank: int, shards: Mapping[str, Array]) -> _Receipt:
        checksums = {}
        tensors: dict[str, Array] = {}
        for name, shard in shards.items():
            grid = _blocks(shard.shape, _block_shape(shard.shape, shard.itemsize))
            blocks = [_as_tensor(np.asarray(view(shard, box))) for _, box in grid]
            checksums[name] = [sha256(block) for block in blocks]
            if self.needs(rank, name):
                tensors |= {f"{name}#{number}": block for number, block in enumerate(blocks)}
        if not tensors:
            return checksums, 0
        file = self.path / folder / _file_name(rank)
        write_tensors(file, tensors)
        return checksums, file.stat().st_size

    def check(self, folder: str, receipts: Sequence[_Receipt]) -> None:
        self.check_copies([checksums for checksums, _ in receipts])

    def commit(self, folder: str, receipts: Sequence[_Receipt]) -> None:
        sizes = {_file_name(rank): size for rank, (_, size) in enumerate(receipts) if size}
        self.check_visible([self.path / folder / name for name in sizes])
        arrays = {name: self._describe(name, receipts) for name in self.entries}
        index = {"format": FORMAT, "version": VERSION, "folder": folder, "files": sizes}
        body = {**index, "arrays": arrays}
        sync(self.path / folder)
        sync(self.path)
        write_file(self.path / INDEX, json.dumps({**body, "sha256": _digest(body)}).encode())
        sync(self.path)
        sync(self.path.resolve().parent)
        for other in self.path.iterdir():
            if other.name != folder and _FOLDER.fullmatch(other.name):
                shutil.rmtree(other, ignore_errors=True)

    def abandon(self, folder: str) -> None:
        shutil.rmtree(self.path / folder, ignore_errors=True)

    def _holders(self, name: str) -> Array:
        """The ranks, by shard and replica. The first writes; it varies, to spread the work."""
        entry = self.entries[name]
        holders = entry.layout._tiling(entry.shape).holders[:, 0]
        return np.roll(
            holders, zlib.crc32(name.encode(errors="replace")) % holders.shape[1], axis=1
        )

    def _describe(self, name: str, receipts: Sequence[_Receipt]) -> dict[str, Any]:
        entry, shards = self.entries[name], []
        for rank in self._holders(name)[:, 0].tolist():
            box = entry.layout.box(entry.shape, rank) or ()
            if checksums := receipts[rank][0][name]:
                shards.append(
                    {
                        "file": _file_name(rank),
                        "start": [span.start for span in box],
                        "shape": box_shape(box),
                        "block": _block_shape(box_shape(box), entry.dtype.itemsize),
                        "sha256": checksums,
                    }
                )
        return {"dtype": entry.dtype.name, "shape": entry.shape, "shards": shards}


def read_native(path: Path) -> Contents:
    """Describe the checkpoint in the folder `path`. No shard is opened yet."""
    with reading(file := path / INDEX):
        index = _read_index(file)
        if index.pop("sha256") != _digest(index):
            raise damaged(file, "its contents do not match its checksum")
        folder = file_within(path, index["folder"], file)

        @lru_cache(_MOST_OPEN_FILES)
        def opened(shards: Path) -> Any:
            if (size := shards.stat().st_size) != (saved := index["files"][shards.name]):
                raise damaged(shards, f"it has {size:,} bytes, but {saved:,} were saved")
            return open_tensors(shards, "pread")  # a mapping would count as this rank's memory

        def stored(name: str, shard: dict[str, Any]) -> StoredShard:
            shards = file_within(folder, shard["file"], file)
            read = partial(_read_blocks, opened, shards, name, shard)
            return StoredShard(box_at(shard["start"], shard["shape"]), shards, read)

        arrays = {
            name: StoredArray(
                name,
                tuple(array["shape"]),
                as_dtype(array["dtype"]),
                [stored(name, shard) for shard in array["shards"]],
                file,
            )
            for name, array in index["arrays"].items()
        }
    return Contents(FORMAT, arrays)


def _read_index(file: Path) -> dict[str, Any]:
    index = json.loads(file.read_bytes())
    if not isinstance(index, dict) or index.get("format") != FORMAT:
        raise CheckpointError(
            f"{file} is not the index of a fakehccl checkpoint; use another folder"
        )
    if index["version"] != VERSION:
        raise CheckpointError(
            f"{file} has version {index['version']!r} of the format, but this release knows only "
            f"{VERSION}; upgrade fakehccl"
        )
    return index


def _check_replaceable(file: Path) -> None:
    """A save may replace a checkpoint, even a damaged one, but no other file of that name."""
    if not any(_FOLDER.fullmatch(other.name) for other in file.parent.iterdir()):
        with reading(file):
            _read_index(file)


def _read_blocks(
    opened: Callable[[Path], Any],
    file: Path,
    name: str,
    shard: dict[str, Any],
    box: Box,
    out: Array,
) -> bool:
    for number, block in _blocks(shard["shape"], shard["block"], box):
        tensor = opened(file).get_tensor(f"{name}#{number}")
        if sha256(tensor) != shard["sha256"][number]:
            raise damaged(file, f"block {number} of {name!r} does not match its checksum")
        values = tensor.reshape(-1).view(out.dtype).reshape(box_shape(block))
        pairs = zip(block, box, strict=True)
        overlap = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
        out[relative(overlap, box)] = values[relative(overlap, block)]
        del tensor, values  # before the next block is read
    return True


def _block_shape(shape: Sequence[int], itemsize: int) -> list[int]:
    """The shape of the largest block that is contiguous and has at most BLOCK_BYTES."""
    room, lengths = BLOCK_BYTES // itemsize, []
    for length in reversed(shape):
        lengths.append(max(1, min(length, room)))
        room //= max(1, length)
    return lengths[::-1]


def _blocks(
    shape: Sequence[int], block: Sequence[int], wanted: Box | None = None
) -> Iterator[tuple[int, Box]]:
    """The row-major number and the box of each block of a shard that overlaps `wanted`."""
    counts = [-(-length // step) for length, step in zip(shape, block, strict=True)]
    spans = zip(wanted or whole_box(shape), block, strict=True)
    for place in itertools.product(*(range(s.start // n, -(-s.stop // n)) for s, n in spans)):
        number = 0
        for index, count in zip(place, counts, strict=True):
            number = number * count + index
        ends = zip(place, block, shape, strict=True)
        yield number, tuple(slice(i * n, min(i * n + n, length)) for i, n, length in ends)


def _as_tensor(block: Array) -> Array:
    """Safetensors has no complex128, so that is stored as pairs of float64."""
    return block[..., None].view(np.float64) if block.dtype == np.complex128 else block


def _digest(index: dict[str, Any]) -> str:
    """A checksum that stays the same if the file is only reformatted."""
    text = json.dumps(index, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def _file_name(rank: int) -> str:
    return f"rank-{rank:05}.safetensors"
