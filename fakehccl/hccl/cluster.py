"""The machines that a job pretends to run on."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cached_property

from collectives._calls.arguments import as_integer
from collectives._checks.waivers import Waive, as_waived, how_to_waive
from fakehccl.hccl.chips import Chip, find_chip
from fakehccl.hccl.rank_table import (
    MAX_RANKS,
    RankTable,
    RankTableError,
    fill_servers,
    find_flaw,
    read_rank_table,
)

TableLike = RankTable | str | os.PathLike[str]


@dataclass(frozen=True)
class Cluster:
    """A size, with the rank table and the chip if the user gave them."""

    size: int
    given_table: RankTable | None = None
    chip: Chip | None = None
    waived: tuple[str, ...] = ()
    """The checks that are switched off."""

    @classmethod
    def describe(
        cls,
        size: int | None,
        rank_table: TableLike | None = None,
        chip: str | None = None,
        waive: Waive = (),
    ) -> Cluster:
        """Check a user's `size`, `rank_table` and `chip`, alone and against each other."""
        table = as_table(rank_table, chip)
        if size is None:
            if table is None:
                raise TypeError("give the number of ranks, or a rank table")
            size = table.size
        size = at_least(1, size, "size")
        if size > MAX_RANKS:
            raise ValueError(f"the size is {size:,}, but a cluster has at most {MAX_RANKS:,} ranks")
        if table is not None and table.size != size:
            raise ValueError(
                f"the size is {size}, but the rank table has {table.size} ranks; "
                "leave the size out, and the table sets it"
            )
        cluster = cls(size, table, None if chip is None else find_chip(chip), as_waived(waive))
        if "rank-table" not in cluster.waived and (objection := cluster._objection()):
            raise RankTableError(f"{objection}.\n{how_to_waive('rank-table')}")
        return cluster

    def _objection(self) -> str | None:
        chip, table = self.chip, self.given_table
        if chip is None or (table is None and chip.most_ranks is None):
            return None
        if table is not None and (flaw := find_flaw(table, chip.table_versions)):
            return flaw
        objection = chip.world_objection(self.table)
        return objection and f"Ascend {chip.name} {objection}; change the world, or the chip"

    @property
    def checks_files(self) -> bool:
        return self.size > 1 and "files" not in self.waived

    @cached_property
    def table(self) -> RankTable:
        """The user's table. Failing that, one server; or, for a named chip, one that fits it."""
        if self.given_table is not None or self.chip is None:
            return self.given_table or fill_servers(self.size, self.size)
        per_server = self.chip.devices_in_a_server(self.size)
        return fill_servers(self.size, per_server, self.chip.table_versions[0])

    def environment(self, rank: int, table_file: str | os.PathLike[str]) -> dict[str, str]:
        """Return the variables that place `rank`, given a file that holds `self.table`."""
        neighbours = self.table.local_ranks(rank)
        return {
            "RANK_ID": str(rank),
            "RANK_SIZE": str(self.size),
            "DEVICE_ID": str(self.table.devices[rank].device_id),
            "RANK_TABLE_FILE": os.path.abspath(table_file),
            "LOCAL_RANK": str(neighbours.index(rank)),
            "LOCAL_WORLD_SIZE": str(len(neighbours)),
        }


def as_table(table: TableLike | None, chip: str | None = None) -> RankTable | None:
    """Load `table` if it is a path. With a chip, its flaws are errors later and get no warning."""
    if table is None or isinstance(table, RankTable):
        return table
    if not isinstance(table, str | os.PathLike):
        raise TypeError(f"rank_table must be a RankTable or a path, not {type(table).__name__}")
    return read_rank_table(table, warns_of_flaws=chip is None)


def at_least(least: int, value: int, name: str) -> int:
    """Return the argument called `name` as an int, if it is one and not below `least`."""
    if (number := as_integer(value, name)) < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number
