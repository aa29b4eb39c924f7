"""What one mesh axis does to an array, in the words of PyTorch and Paddle 3."""

from dataclasses import dataclass
from typing import Any

from collectives.sharding.errors import LayoutError, as_integer


@dataclass(frozen=True)
class Shard:
    """The axis cuts this dim of the array. A negative dim counts from the end."""

    dim: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "dim", as_integer(self.dim, "the dim of a Shard"))


@dataclass(frozen=True)
class Replicate:
    """Ranks along the axis hold equal copies."""


@dataclass(frozen=True)
class Partial:
    """Ranks along the axis hold the terms of a pending sum."""


Placement = Shard | Replicate | Partial


def as_placement(given: Any) -> Placement:
    """Return one of our placements for one of ours or of PyTorch's, without importing PyTorch."""
    if isinstance(given, Placement):
        return given
    # The exact class counts: PyTorch's variants, such as _StridedShard, hold other elements.
    kind = type(given).__name__
    if kind == "Shard" and hasattr(given, "dim"):
        return Shard(given.dim)
    if kind == "Replicate":
        return Replicate()
    if kind == "Partial" and getattr(given, "reduce_op", None) == "sum":
        return Partial()
    raise LayoutError(
        f"a placement must be Shard(dim), Replicate() or Partial() for a sum, not {given!r}"
    )
