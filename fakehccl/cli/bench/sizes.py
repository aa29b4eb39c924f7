"""Which sizes to time."""

import itertools
from collections.abc import Iterator

import psutil

from fakehccl.cli.bench.kinds import KINDS
from fakehccl.cli.units import format_bytes

_MOST_SIZES = 1000
_BUFFERS_OF_A_RANK = 3  # its input, its result, and what that should be


def sizes_between(smallest: int, largest: int, factor: float, step: int | None) -> list[int]:
    """Each is `step` more than the last, or else `factor` times it."""
    if smallest > largest:
        raise ValueError(f"-b {smallest} is above -e {largest}; give the smallest size to -b")

    def endless() -> Iterator[float]:
        size: float = smallest
        while True:
            yield size
            size = size * factor if step is None else size + step

    in_range = itertools.takewhile(lambda size: size <= largest, endless())
    sizes = [round(size) for size in itertools.islice(in_range, _MOST_SIZES + 1)]
    if len(sizes) > _MOST_SIZES:
        flag = "-f" if step is None else "-i"
        raise ValueError(f"that is more than {_MOST_SIZES:,} sizes; give a larger {flag}")
    return sizes


def cases_of(kind: str, sizes: list[int], ranks: int, itemsize: int) -> list[tuple[str, int]]:
    """Round each size down to whole elements in each block, but to no fewer than one."""
    unit = itemsize * (ranks if KINDS[kind].has_blocks else 1)
    return [(kind, size) for size in sorted({max(size // unit, 1) * unit for size in sizes})]


def check_memory(largest: int, ranks: int) -> None:
    needed = _BUFFERS_OF_A_RANK * ranks * largest
    if needed > (available := psutil.virtual_memory().available):
        raise ValueError(
            f"{ranks:,} ranks at {format_bytes(largest)} need {format_bytes(needed)} of memory, "
            f"but {format_bytes(available)} is free; lower -e or -p"
        )
