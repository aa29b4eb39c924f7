"""What each Ascend chip refuses, by Huawei's documents. None of it was checked on hardware."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from fakehccl.hccl.rank_table import RankTable


@dataclass(frozen=True)
class Chip:
    """One chip's limits. Dtypes go by their numpy names."""

    name: str
    moves: tuple[str, ...]
    reduces: tuple[str, ...]
    refused_ops: Mapping[str, tuple[str, ...]] = field(default_factory=dict, compare=False)
    limits_groups: bool = False
    sorts_members: bool = True
    """Whether `create_group` numbers a group's ranks in rising order, however they are listed."""

    def dtype_objection(self, dtype: str, op: str | None) -> str | None:
        """Say why this chip cannot move `dtype`, or reduce it by `op`; None if it can."""
        if op is None:
            # HCCL has no bool, but frameworks move it as bytes.
            if dtype in self.moves or dtype == "bool":
                return None
            return f"cannot move {dtype}; it moves {', '.join(self.moves)}"
        if dtype not in self.reduces:
            return f"cannot reduce {dtype}; cast to one of {', '.join(self.reduces)}"
        if op in self.refused_ops.get(dtype, ()):
            able = [other for other in self.reduces if op not in self.refused_ops.get(other, ())]
            return f"has no {op} of {dtype}; cast to one of {', '.join(able)}"
        return None

    def group_objection(self, world_ranks: Iterable[int], table: RankTable) -> str | None:
        """Say why this chip cannot form a group of `world_ranks`; None if it can."""
        if not self.limits_groups:
            return None
        shares: dict[str, list[int]] = {}
        for rank in world_ranks:
            server, device = table.devices[rank]
            shares.setdefault(server, []).append(device)
        first, *_ = shares
        for server, devices in shares.items():
            if len(devices) != len(shares[first]):
                return (
                    "needs the same number of a group's ranks on each server, but "
                    f"{first!r} has {len(shares[first])} and {server!r} has {len(devices)}"
                )
            if len(devices) not in (1, 2, 4, 8):
                return (
                    "needs 1, 2, 4 or 8 of a group's ranks on each server, but "
                    f"{server!r} has {len(devices)}"
                )
            if len(devices) in (2, 4) and len({device // 4 for device in devices}) > 1:
                return (
                    f"needs a server's {len(devices)} ranks of a group within devices 0-3 or 4-7, "
                    f"but on {server!r} they use devices {sorted(devices)}"
                )
        return None


_MOVES = (
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64"),
)
_910_REDUCES = ("int8", "int32", "int64", "float16", "float32")
_910B_MOVES = (*_MOVES, "bfloat16")
_910B_REDUCES = (*_910_REDUCES, "int16", "bfloat16")
_NO_PROD = {"int16": ("prod",), "bfloat16": ("prod",)}

CHIPS = {
    chip.name: chip
    for chip in (
        Chip("910", _MOVES, _910_REDUCES, limits_groups=True),
        Chip("910B", _910B_MOVES, _910B_REDUCES, _NO_PROD),
        Chip("910C", _910B_MOVES, _910B_REDUCES, _NO_PROD),
        Chip(
            "950", _910B_MOVES, (*_910B_REDUCES, "uint64", "float64"), _NO_PROD, sorts_members=False
        ),
        Chip(
            "310P",
            _MOVES,
            ("int8", "int16", "int32", "float16", "float32"),
            {"int16": ("prod", "max", "min")},
        ),
    )
}


def find_chip(name: str) -> Chip:
    """Return the chip that a user named, in either case and with or without "Ascend"."""
    try:
        return CHIPS[str(name).upper().removeprefix("ASCEND").strip()]
    except KeyError:
        raise ValueError(
            f"unknown chip {name!r}: choose 910, 910B (Atlas A2), 910C (Atlas A3), 950 "
            "or 310P (Atlas 300I Duo)"
        ) from None
