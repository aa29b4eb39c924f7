"""Reads mpi4py's buffer arguments, such as `x`, `[x, MPI.INT]` and `[x, counts, displs, 'd']`."""

from __future__ import annotations

import itertools
import operator
from typing import Any

from fakehccl.adapters.mpi4py.data.datatypes import BY_CODE, Datatype
from fakehccl.adapters.mpi4py.data.memory import BOTTOM, IN_PLACE, Memory, memory_of
from fakehccl.adapters.mpi4py.data.predefined import BYTE
from fakehccl.adapters.mpi4py.data.spans import Span

__tracebackhide__ = True


def is_in_place(given: Any) -> bool:
    return given is None or given is IN_PLACE


def read_whole(given: Any, *, is_written: bool) -> Span:
    return read_blocks(given, 1, is_written=is_written)[0]


def read_blocks(given: Any, blocks: int, *, is_written: bool) -> list[Span]:
    """Equal blocks, one after another. A count is that of each."""
    memory, count, displ, datatype = _unpack(given, (list, tuple), is_written)
    start = 0 if displ is None else operator.index(displ)
    if start:
        start *= _extent(datatype)
        if not 0 < start <= memory.array.size:
            raise ValueError(f"message: displacement {displ} is outside the buffer")
    if count is None:
        count, rest = divmod(_entries(memory.array.size - start, datatype), blocks)
        if rest:
            raise ValueError(
                f"message: cannot infer count, as {count * blocks + rest} entries do not make "
                f"{blocks} equal blocks"
            )
    elif (count := operator.index(count)) < 0:
        raise ValueError(f"message: negative count {count}")
    elif count and given[0] is None:
        raise ValueError(f"message: buffer is None but count is {count}")
    step = count * datatype.extent if blocks > 1 else 0
    return [Span(memory, start + block * step, count, datatype) for block in range(blocks)]


def read_vector(given: Any, blocks: int, *, is_written: bool) -> list[Span]:
    memory, counts, displs, datatype = _unpack(given, (tuple,), is_written)
    if counts is None:
        each, rest = divmod(_entries(memory.array.size, datatype), blocks or 1)
        counts = [each + (block < rest) for block in range(blocks)]
    counts = per_block([counts] * blocks if _is_integer(counts) else counts, blocks)
    if displs is None:
        displs = [0, *itertools.accumulate(counts)][:blocks]
    displs = per_block(
        [displs * n for n in range(blocks)] if _is_integer(displs) else displs, blocks
    )
    extent = datatype.extent
    return [Span(memory, at * extent, n, datatype) for at, n in zip(displs, counts, strict=True)]


def read_typed(given: Any, blocks: int, *, is_written: bool) -> list[Span]:
    """For Alltoallw: a datatype for each block, and displacements in bytes."""
    if not 2 <= len(given) <= 4:
        raise ValueError("message: expecting 2 to 4 items")
    source, *middle, datatypes = given
    counts, displs = middle[0] if len(middle) == 1 else middle or (None, None)
    if (source is None or source is BOTTOM) and (counts is None or displs is None):
        raise ValueError("message: BOTTOM needs counts and displacements")
    if counts is None and displs is None:
        counts, displs = [1] * blocks, [0] * blocks
    if len(datatypes) != blocks:
        raise ValueError(f"expecting {blocks} datatypes, got {len(datatypes)}")
    memories = [memory_of(source, is_written=is_written)] * blocks
    return list(
        map(Span, memories, per_block(displs, blocks), per_block(counts, blocks), datatypes)
    )


def per_block(values: Any, blocks: int) -> list[int]:
    found = [operator.index(value) for value in values]
    if len(found) != blocks:
        raise ValueError(f"expecting {blocks} items, got {len(found)}")
    return found


def _is_integer(value: Any) -> bool:
    return hasattr(value, "__index__") and not getattr(value, "ndim", 0)


def _unpack(
    given: Any, pairs: tuple[type, ...], is_written: bool
) -> tuple[Memory, Any, Any, Datatype]:
    """A count that is one of `pairs` has the displacement in it too."""
    count = displ = datatype = None
    if not isinstance(given, list | tuple):
        if given is None or isinstance(given, int):
            raise TypeError(f"message: expecting buffer or list/tuple, not {given!r}")
        source = given
    elif len(given) == 2 and isinstance(given[1], Datatype | str):
        source, datatype = given
    elif len(given) in (2, 3):
        source, count, datatype = (*given, None)[:3]
        if isinstance(count, pairs):
            count, displ = count  # type: ignore[misc]
    elif len(given) == 4:
        source, count, displ, datatype = given
    else:
        raise ValueError("message: expecting 2 to 4 items")
    memory = memory_of(source, is_written=is_written)
    if not isinstance(datatype, Datatype):
        code = memory.format if datatype is None and source is not None else datatype
        if code != "bytes" and code not in BY_CODE:
            kind = BufferError if str(code)[0] in "<>!" else KeyError
            raise kind(f"cannot map {code!r} to an MPI datatype; pass one, as in [x, MPI.BYTE]")
        datatype = BYTE if code == "bytes" else BY_CODE[str(code)]
    return memory, count, displ, datatype


def _extent(datatype: Datatype) -> int:
    if not datatype or datatype.extent <= 0:
        raise ValueError("message: cannot count in a datatype that is null or has no extent")
    return int(datatype.extent)


def _entries(nbytes: int, datatype: Datatype) -> int:
    entries, rest = divmod(nbytes, _extent(datatype)) if nbytes else (0, 0)
    if rest:
        raise ValueError(
            f"message: cannot infer count, as the buffer's {nbytes} bytes are not a multiple of "
            f"the datatype's extent, {datatype.extent}"
        )
    return entries
