"""The steps of writing a checkpoint, which `save` runs on all ranks and `convert` alone."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from collectives._calls.arrays import Array
from collectives.errors import MismatchError
from collectives.sharding.checkpoint.stored import CheckpointError
from collectives.sharding.layouts.boxes import format_box
from collectives.sharding.layouts.layout import Layout


@dataclass(frozen=True)
class ArrayEntry:
    """An array to be written. Its layout has no pending sum, and counts the writing ranks."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    layout: Layout


class Writer(ABC):
    """One format. Making a writer touches no file, and refuses what the format cannot hold."""

    def __init__(self, path: Path, entries: Mapping[str, ArrayEntry], size: int) -> None:
        self.path, self.entries, self.size = path, entries, size

    @abstractmethod
    def prepare(self) -> str:
        """On one rank: make a folder to write into, and return its name."""

    def needs(self, rank: int, name: str) -> bool:
        """Whether `write` must be given the shard of `name` on `rank`."""
        return rank in self.entries[name].layout.mesh

    @abstractmethod
    def write(self, folder: str, rank: int, shards: Mapping[str, Array]) -> Any:
        """On each rank: write its file, and return a receipt that can be pickled."""

    @abstractmethod
    def check(self, folder: str, receipts: Sequence[Any]) -> None:
        """Raise if the receipts show that the files must not become the checkpoint."""

    @abstractmethod
    def commit(self, folder: str, receipts: Sequence[Any]) -> None:
        """On one rank: make the files the checkpoint, in one step."""

    @abstractmethod
    def abandon(self, folder: str) -> None:
        """On one rank: delete what was written, in place of `commit`."""

    def check_copies(self, checksums: Sequence[Mapping[str, object]]) -> None:
        """Raise if replicas differ. `checksums` has each rank's, by the array's name."""
        for name, entry in self.entries.items():
            for first, *others in entry.layout._tiling(entry.shape).holders[:, 0].tolist():
                for rank in others:
                    if checksums[rank][name] != checksums[first][name]:
                        box = format_box(entry.layout.box(entry.shape, rank) or ())
                        raise MismatchError(
                            f"save found that ranks {first} and {rank} hold different copies of "
                            f"{name!r}{box}, so nothing was saved; to_global() shows where"
                        )

    def check_visible(self, files: Iterable[Path]) -> None:
        """Raise unless this rank sees what the others wrote."""
        for file in files:
            if not file.exists():
                raise CheckpointError(
                    f"{file} was written, but rank 0 cannot see it; save to a file system that "
                    "all ranks share, and one checkpoint at a time"
                )


def sha256(array: Array) -> str:
    """The checksum of an array's bytes, in C order."""
    return hashlib.sha256(array.ravel().view(np.uint8).data).hexdigest()
