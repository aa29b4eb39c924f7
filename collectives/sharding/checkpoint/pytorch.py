"""Reading what `torch.distributed.checkpoint` saves, with no PyTorch and without running its code.

Both the index and each shard are pickles, and a pickle may name any function for the loader to
call. Here every name stands for a class that only stores its arguments. Nothing is ever imported or
called, and the reader picks what it needs out of the resulting tree.
"""

import io
import mmap
import pickle
import struct
import zipfile
import zlib
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from collectives._calls.arrays import Array
from collectives._calls.dtypes import as_dtype
from collectives.sharding.checkpoint.files import DTYPES, open_tensors
from collectives.sharding.checkpoint.stored import (
    CheckpointError,
    Contents,
    StoredArray,
    StoredShard,
    box_at,
    file_within,
    reading,
)
from collectives.sharding.errors import as_shape
from collectives.sharding.layouts.boxes import Box

INDEX = ".metadata"

# A zip entry's data follows a header of 30 bytes, which ends with the lengths of two more fields.
_ENTRY_HEADER = struct.Struct("<26xHH")


class _Inert:
    """What a pickle gets for any class or function that it names."""

    name = ""
    args: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        """Drop the items of a mapping such as an OrderedDict. None of those is needed."""


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[_Inert]:
        return type("Inert", (_Inert,), {"name": name})

    def persistent_load(self, pid: Any) -> Any:
        return pid


class _Window(io.RawIOBase):
    """A range of memory as a file, without the copy that BytesIO would make."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._at = data, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(0, offset + (0, self._at, len(self._data))[whence])
        return self._at

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        part = self._data[self._at : self._at + len(buffer)]
        buffer[: len(part)] = part
        self._at += len(part)
        return len(part)


def read_pytorch(path: Path) -> Contents:
    """Describe the checkpoint in the folder `path`. Nested keys are joined by dots."""
    arrays, skipped = {}, {}
    with reading(file := path / INDEX):
        index = _unpickled(file.read_bytes()).state
        places = {
            (key.state["fqn"], _size(key.state["offset"])): place.state
            for key, place in index["storage_data"].items()
            if key.state.get("offset") is not None
        }
        for name, entry in index["state_dict_metadata"].items():
            if entry.name != "TensorStorageMetadata":
                skipped[name] = "it is a pickled object, which only running its code could load"
                continue
            if (kind := entry.state["properties"].state[0].name) not in (
                *DTYPES.values(),
                "complex128",
            ):
                skipped[name] = f"its dtype, {kind}, is not supported"
                continue
            shards = []
            for chunk in entry.state["chunks"]:
                start, shape = _size(chunk.state["offsets"]), _size(chunk.state["sizes"])
                if 0 not in shape:
                    place = places[name, start]
                    data = file_within(path, place["relative_path"], file)
                    read = partial(_read_chunk, data, place, name, shape)
                    shards.append(StoredShard(box_at(start, shape), data, read))
            shape = _size(entry.state["size"])
            if any(len(shard.box) != len(shape) for shard in shards):
                raise ValueError(f"the chunks of {name!r} do not have its {len(shape)} dims")
            arrays[name] = StoredArray(name, shape, as_dtype(kind), shards, file)
    return Contents("pytorch", arrays, skipped)


def _read_chunk(
    file: Path, place: dict[str, Any], name: str, shape: tuple[int, ...], box: Box, out: Array
) -> bool:
    if transforms := place.get("transform_descriptors"):
        raise CheckpointError(f"{file} was saved with {transforms}; save it with no _extensions")
    with file.open("rb") as stream:
        whole = memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
    if bytes(whole[:2]) != b"PK" and bytes(whole[8:9]) == b"{":  # serialization_format=SAFETENSORS
        out[...] = open_tensors(file).get_slice(name)[box]
        return False
    data = whole[place["offset"] : place["offset"] + place["length"]]
    if len(data) != place["length"]:
        raise ValueError(f"it ends before {name!r} does")
    tensor, has_crc = _saved_tensor(data, name, shape, out.dtype)
    out[...] = tensor[box]
    return has_crc


def _saved_tensor(
    data: memoryview, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> tuple[Array, bool]:
    """A view of the one tensor in what `torch.save` wrote, and whether it has a CRC.

    That is a zip of a pickle and raw bytes.
    """
    with zipfile.ZipFile(_Window(data)) as archive:
        entries = {each.filename.partition("/")[2]: each for each in archive.infolist()}

    def contents(entry: zipfile.ZipInfo) -> memoryview:
        start = entry.header_offset + _ENTRY_HEADER.size
        start += sum(_ENTRY_HEADER.unpack_from(data, entry.header_offset))
        found = data[start : start + entry.file_size]
        if entry.CRC not in (0, zlib.crc32(found)):  # PyTorch can be told to write none
            raise ValueError(f"{name!r} does not match its CRC")
        return found

    if "byteorder" in entries and bytes(contents(entries["byteorder"])) != b"little":
        raise ValueError(f"{name!r} is not little-endian")
    call = _unpickled(bytes(contents(entries["data.pkl"])))
    call = call.args[0] if call.name == "_rebuild_parameter" else call
    if call.name not in ("_rebuild_tensor_v2", "_rebuild_tensor_v3"):
        raise ValueError(f"{name!r} is not a plain tensor")
    storage, offset, lengths, strides = call.args[:4]
    if tuple(lengths) != shape:
        raise ValueError(f"a chunk of {name!r} has shape {tuple(lengths)}, not {shape}")
    entry = entries[f"data/{storage[2]}"]
    raw, size = contents(entry), dtype.itemsize
    # numpy refuses strides that would reach outside the buffer.
    tensor: Array = np.ndarray(shape, dtype, raw, offset * size, [step * size for step in strides])
    return tensor, entry.CRC != 0


def _unpickled(data: bytes) -> Any:
    try:
        return _InertUnpickler(io.BytesIO(data)).load()
    except MemoryError:  # the pickle is in memory already, so it states a wrong length
        raise ValueError("its pickle asks for more memory than there is") from None


def _size(value: Any) -> tuple[int, ...]:
    """A `torch.Size`, or a plain sequence."""
    return as_shape(value.args[0] if isinstance(value, _Inert) else value)
