"""One rank's file, as `mindspore.save_checkpoint` writes it in either of its formats."""

import math
import mmap
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from collectives._calls.arrays import Array
from collectives._calls.dtypes import as_dtype
from collectives.sharding.checkpoint.files import DTYPES, open_tensors, read_safetensors
from collectives.sharding.checkpoint.mindspore.protobuf import fields
from collectives.sharding.checkpoint.stored import (
    Contents,
    StoredArray,
    StoredShard,
    reading,
    whole_box,
)
from collectives.sharding.layouts.boxes import Box

SUFFIXES = (".safetensors", ".ckpt")

# With crc_check=True a .ckpt file ends in this word, and the CRC in ten bytes.
_CRC_MARK, _CRC_BYTES = b"crc_num", 10

# Whether a file matches its CRC, or None if it has none.
_Verify = Callable[[], bool | None]


def read_rank_file(file: Path) -> Contents:
    """Describe a file's arrays. If it has a CRC, that is checked when the first is read."""
    with reading(file):
        contents, verify = _read_ckpt(file) if file.suffix == ".ckpt" else _read_tensors(file)
    once = cache(verify)

    def checked(shard: StoredShard, box: Box, out: Array) -> bool:
        if (matches := once()) is False:
            raise ValueError("its contents do not match its CRC")
        shard.read(box, out)
        return matches is not None

    arrays = {
        name: replace(x, shards=[replace(each, read=partial(checked, each)) for each in x.shards])
        for name, x in contents.arrays.items()
    }
    return replace(contents, arrays=arrays)


def _read_tensors(file: Path) -> tuple[Contents, _Verify]:
    def verify() -> bool | None:
        handle, crc = open_tensors(file), 0
        if (saved := (handle.metadata() or {}).get("crc_num")) is None:
            return None
        for name in sorted(handle.keys()):
            # bytes(), as MindSpore has it: of a 0-d integer n, that gives n zeros.
            crc = zlib.crc32(bytes(handle.get_tensor(name)), zlib.crc32(name.encode(), crc))
        return str(crc) == str(saved)

    return read_safetensors(file), verify


def _read_ckpt(file: Path) -> tuple[Contents, _Verify]:
    with file.open("rb") as stream:
        data = memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
    saved = None
    if data[-len(_CRC_MARK) - _CRC_BYTES : -_CRC_BYTES] == _CRC_MARK:
        data, saved = data[: -len(_CRC_MARK) - _CRC_BYTES], int.from_bytes(data[-_CRC_BYTES:])
    # A large array is several values of one name, each with a run of its bytes.
    runs, skipped = defaultdict(list), {}
    for value in map(fields, fields(data)[1]):
        name = bytes(value[1][0]).decode()
        tensor = fields(value[2][0]) if value[2] else None
        kind = "a map" if tensor is None else bytes(tensor[2][0]).decode()
        if tensor is not None and kind.lower() in DTYPES.values():
            runs[name].append(tensor)
        else:
            skipped[name] = f"it is not an array of numbers, but {kind}"
    arrays = {name: _stored(file, name, tensors) for name, tensors in runs.items()}
    contents = Contents("mindspore", arrays, skipped)
    return contents, lambda: None if saved is None else saved == zlib.crc32(data)


def _stored(file: Path, name: str, tensors: Sequence[dict[int, list[Any]]]) -> StoredArray:
    dtype, shape = as_dtype(bytes(tensors[0][2][0]).decode().lower()), tuple(tensors[0][1])
    runs = [np.frombuffer(tensor[3][0], dtype) for tensor in tensors]
    count = sum(map(len, runs))
    shape = () if shape == (0,) and count == 1 else shape  # MindSpore's spelling of a scalar
    if count != math.prod(shape):
        raise ValueError(f"{name!r} has {count} elements, but the shape {shape}")

    def read(box: Box, out: Array) -> bool:
        out[...] = (runs[0] if len(runs) == 1 else np.concatenate(runs)).reshape(shape)[box]
        return False

    return StoredArray(name, shape, dtype, [StoredShard(whole_box(shape), file, read)], file)
