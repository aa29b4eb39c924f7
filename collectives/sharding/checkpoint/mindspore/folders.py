"""Reading and writing the folders `rank_0`, `rank_1` and so on."""

import math
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from collectives._calls.arrays import Array
from collectives._files import write_file
from collectives.sharding.checkpoint.files import check_storable, sync, write_tensors
from collectives.sharding.checkpoint.mindspore.rank_file import SUFFIXES, read_rank_file
from collectives.sharding.checkpoint.mindspore.strategy import (
    ParameterStrategy,
    read_strategy,
    strategy_json,
)
from collectives.sharding.checkpoint.stored import CheckpointError, Contents, StoredArray, damaged
from collectives.sharding.checkpoint.writer import ArrayEntry, Writer, sha256
from collectives.sharding.layouts.boxes import box_shape

STRATEGY_FILES = ("strategy.json", "strategy.ckpt")


class MindSporeWriter(Writer):
    """Every rank writes all that it holds, copies too, as MindSpore's tools expect."""

    def __init__(self, path: Path, entries: Mapping[str, ArrayEntry], size: int) -> None:
        super().__init__(path.resolve(), entries, size)
        for name, entry in entries.items():
            check_storable(name, entry.dtype)
        self._strategy = strategy_json(entries, size)

    def prepare(self) -> str:
        if self.path.exists() and any(self.path.iterdir()):
            raise CheckpointError(
                f"{self.path} is not empty, and MindSpore's folders cannot be replaced in one "
                "step; save to a new folder"
            )
        folder = f".{self.path.name}-{os.urandom(8).hex()}.tmp"
        (self.path.parent / folder).mkdir(parents=True)
        return folder

    def write(self, folder: str, rank: int, shards: Mapping[str, Array]) -> dict[str, str]:
        file = self._file(folder, rank)
        file.parent.mkdir()
        write_tensors(file, shards, {"format": "ms"})
        sync(file.parent)
        return {name: sha256(shard) for name, shard in shards.items()}

    def check(self, folder: str, receipts: Sequence[dict[str, str]]) -> None:
        self.check_copies(receipts)

    def commit(self, folder: str, receipts: Sequence[dict[str, str]]) -> None:
        self.check_visible(self._file(folder, rank) for rank in range(self.size))
        scratch = self.path.parent / folder
        write_file(scratch / STRATEGY_FILES[0], self._strategy)
        sync(scratch)
        scratch.rename(self.path)
        sync(self.path.parent)

    def abandon(self, folder: str) -> None:
        shutil.rmtree(self.path.parent / folder, ignore_errors=True)

    def _file(self, folder: str, rank: int) -> Path:
        return self.path.parent / folder / f"rank_{rank}" / f"checkpoint_{rank}.safetensors"


def rank_folders(path: Path) -> dict[int, Path]:
    """The folders of the ranks, in order."""
    matches = ((re.fullmatch(r"rank_(\d+)", each.name), each) for each in path.iterdir())
    return dict(sorted((int(match[1]), each) for match, each in matches if match))


def read_mindspore(path: Path, strategy: Path | None) -> Contents:
    """Describe the rank folders in `path`. An array that the strategy lacks is whole."""
    files = {rank: read_rank_file(_only_file(each)) for rank, each in rank_folders(path).items()}
    strategy = strategy or next((path / n for n in STRATEGY_FILES if (path / n).exists()), None)
    if strategy is None and list(files) != [0]:
        raise CheckpointError(
            f"{path} has MindSpore's rank folders, but no {STRATEGY_FILES[0]} to say how its "
            "arrays are cut; name the strategy file with strategy= or --strategy"
        )
    strategies = {} if strategy is None else read_strategy(strategy)
    for each in strategies.values():
        if each.stage is None and max(files) not in each.ranks:
            raise CheckpointError(
                f"{strategy} is for {len(each.ranks)} ranks, but {path} has rank_{max(files)}; "
                "for a pipeline, give the file that mindspore.merge_pipeline_strategys makes"
            )
    arrays = {}
    for name in sorted({name for contents in files.values() for name in contents.arrays}):
        slices = {rank: each.arrays[name] for rank, each in files.items() if name in each.arrays}
        arrays[name] = next(iter(slices.values()))
        if strategy is not None and name in strategies:
            try:
                arrays[name] = _joined(path, slices, strategies[name])
            except CheckpointError:
                raise
            except (ValueError, TypeError) as error:
                raise CheckpointError(f"{strategy} does not fit {name!r}: {error}") from None
    skipped = {name: why for contents in files.values() for name, why in contents.skipped.items()}
    return Contents("mindspore", arrays, skipped)


def _only_file(folder: Path) -> Path:
    files = sorted(each for each in folder.iterdir() if each.suffix in SUFFIXES)
    if len(files) != 1:
        found = ", ".join(each.name for each in files) or "none"
        raise CheckpointError(
            f"{folder} must have one .safetensors or .ckpt file, that of the step to load, "
            f"but it has {found}"
        )
    return files[0]


def _joined(
    path: Path, slices: Mapping[int, StoredArray], strategy: ParameterStrategy
) -> StoredArray:
    """The whole array, from each rank's slice. Of the copies of a slice, the first is read."""
    first = next((x for rank, x in slices.items() if rank in strategy.ranks), None)
    if first is None:
        raise CheckpointError(f"{path}/rank_{strategy.ranks[0]} is missing, with all of its stage")
    stated = None if strategy.shape is None else math.prod(strategy.shape)
    if math.prod(first.shape) == stated:
        return first  # not cut, or joined as it was saved, by integrated_save=True
    layout = strategy.layout(len(first.shape))
    shape = tuple(
        sum(layout.splits[dim]) if dim in layout.splits else length * layout.mesh._count(axes)
        for dim, (length, axes) in enumerate(zip(first.shape, layout.cut_axes, strict=True))
    )
    if stated not in (None, math.prod(shape)):
        raise ValueError(f"the slices of {first.index} make {shape}, not {strategy.shape}")
    shards = []
    for holders in layout._tiling(shape).holders[:, 0].tolist():
        box = layout.box(shape, holders[0]) or ()
        x = next((slices[rank] for rank in holders if rank in slices), None)
        if x is None:
            raise CheckpointError(
                f"{path}/rank_{holders[0]} is missing or lacks {first.name!r}, and no other rank "
                "has that slice"
            )
        if (x.shape, x.dtype) != (box_shape(box), first.dtype):
            needed = f"{first.dtype}{list(box_shape(box))}"
            raise damaged(x.index, f"{x.name!r} is {x.dtype}{list(x.shape)}, not {needed}")
        shards.append(replace(x.shards[0], box=box))
    return StoredArray(first.name, shape, first.dtype, shards, path)
