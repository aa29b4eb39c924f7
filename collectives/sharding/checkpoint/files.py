"""Safetensors files: writing one durably, and reading one as a checkpoint of whole arrays.

The library is imported late, so that programs with no checkpoints do not load its extension.
"""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from collectives._calls.arrays import Array
from collectives._calls.dtypes import as_dtype
from collectives.sharding.checkpoint.stored import (
    CheckpointError,
    Contents,
    StoredArray,
    StoredShard,
    reading,
    whole_box,
)
from collectives.sharding.layouts.boxes import Box

# By the names in a file's header.
DTYPES = {
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "BOOL": "bool",
}


def check_storable(name: str, dtype: np.dtype[Any]) -> None:
    """Refuse what a safetensors file cannot hold under its own name and dtype."""
    if dtype.name not in DTYPES.values():
        raise CheckpointError(f"{name!r} is {dtype}, which safetensors lacks; convert it first")
    if name == "__metadata__":
        raise CheckpointError(f"safetensors reserves the name {name!r}; choose another")


def write_tensors(
    file: Path, tensors: Mapping[str, Array], metadata: dict[str, str] | None = None
) -> None:
    """Write arrays in C order, and wait until they are on the disk."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    try:
        save_file(dict(tensors), file, metadata)
    except SafetensorError as error:
        raise CheckpointError(f"{file} cannot be written: {error}") from None
    # The library leaves it private. A new folder's mode shows the umask.
    file.chmod(file.parent.stat().st_mode & 0o666)
    sync(file)


def sync(path: Path) -> None:
    """Wait until a file's contents, or a folder's entries, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def open_tensors(file: Path, backend: str = "mmap") -> Any:
    """The library's handle on `file`. It is closed when it is dropped."""
    from safetensors import safe_open

    file.open("rb").close()  # for Python's own errors, which tell the causes apart
    return safe_open(file, "np", backend=backend)  # type: ignore[no-untyped-call, unused-ignore]


def read_safetensors(file: Path) -> Contents:
    """Describe the arrays of one file."""
    arrays, skipped = {}, {}
    with reading(file):
        handle = open_tensors(file)
        metadata = handle.metadata() or {}
        for name in sorted(handle.keys()):
            header = handle.get_slice(name)
            # MindSpore packs Int4 into bytes, and says so in the metadata.
            kind = "Int4" if metadata.get(name) == "Int4" else header.get_dtype()
            if kind not in DTYPES:
                skipped[name] = f"its dtype, {kind}, is not supported"
                continue
            shape = tuple(header.get_shape())
            shard = StoredShard(whole_box(shape), file, partial(_read_slice, handle, name))
            arrays[name] = StoredArray(name, shape, as_dtype(DTYPES[kind]), [shard], file)
    return Contents("safetensors", arrays, skipped)


def _read_slice(handle: Any, name: str, box: Box, out: Array) -> bool:
    out[...] = handle.get_slice(name)[box]
    return False
