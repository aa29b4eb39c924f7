"""Checks of single arguments. Each error names the argument, its value and the remedy."""

import functools
import operator
import reprlib
from typing import Any

import numpy as np

from collectives._diagnostics.format import format_numbers

__tracebackhide__ = True

OPS = ("sum", "prod", "max", "min", "avg")
LARGEST_TAG = 32767


def as_integer(value: Any, name: str) -> int:
    if type(value) is int:
        return value
    if (
        not isinstance(value, bool | np.bool_)
        and hasattr(value, "__index__")
        and not np.ndim(value)
    ):
        return operator.index(value)
    raise TypeError(f"{name}={reprlib.repr(value)} is a {type(value).__name__}; pass an integer")


def as_integers(values: Any, name: str) -> tuple[int, ...]:
    try:
        items = tuple(values.tolist() if isinstance(values, np.ndarray) else values)
    except TypeError:
        raise TypeError(
            f"{name}={reprlib.repr(values)} is not a sequence; pass a list of integers"
        ) from None
    if set(map(type, items)) <= {int}:
        return items
    return tuple(as_integer(item, f"{name}[{index}]") for index, item in enumerate(items))


def as_rank(value: Any, name: str, size: int) -> int:
    rank = as_integer(value, name)
    if not 0 <= rank < size:
        wrap = ", and `% comm.size` to wrap around" if name in ("dst", "src") else ""
        raise ValueError(
            f"{name}={rank} is not a rank of this communicator of size {size}; "
            f"use 0 to {size - 1}{wrap}"
        )
    return rank


def as_members(values: Any, rank: int, size: int) -> tuple[int, ...]:
    is_range = type(values) is range
    ranks = _shared_members(values if is_range else as_integers(values, "ranks"), size)
    if rank not in (values if is_range else ranks):
        raise ValueError(
            f"ranks={format_numbers(ranks)} lacks the caller, rank {rank}; only members call group"
        )
    return ranks


class _Span(tuple[int, ...]):
    """The members of a range, with `hash` and `index` in constant time.

    Every emulated member uses both, so with a plain tuple a group would cost its size squared.
    """

    def __init__(self, ranks: range) -> None:
        self._ranks, self._hash = ranks, super().__hash__()

    def __hash__(self) -> int:
        return self._hash

    def index(self, value: Any, *bounds: Any) -> int:
        return super().index(value, *bounds) if bounds else self._ranks.index(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared_members, (self._ranks, max(self._ranks[0], self._ranks[-1]) + 1)


# Emulated members then hold one tuple between them, and not a copy each while they wait.
@functools.lru_cache(maxsize=256)
def _shared_members(ranks: tuple[int, ...] | range, size: int) -> tuple[int, ...]:
    extremes = (*ranks[:1], *ranks[-1:]) if isinstance(ranks, range) else ranks
    if ranks and not 0 <= min(extremes) <= max(extremes) < size:
        problem = f"is not within this communicator of size {size}; use 0 to {size - 1}"
    elif len(set(ranks)) < len(ranks):
        problem = "names a rank twice; list each member once"
    else:
        return _Span(ranks) if isinstance(ranks, range) else ranks
    raise ValueError(f"ranks={format_numbers(ranks)} {problem}")


def as_tag(value: Any) -> int:
    tag = as_integer(value, "tag")
    if not 0 <= tag <= LARGEST_TAG:
        raise ValueError(f"tag={tag} is out of range; use 0 to {LARGEST_TAG}")
    return tag


def as_axis(value: Any, name: str, shape: tuple[int, ...]) -> int:
    axis, ndim = as_integer(value, name), len(shape)
    if ndim == 0:
        raise ValueError(f"x is 0-d, so it has no {name}={axis} to cut; pass at least one dim")
    if not -ndim <= axis < ndim:
        raise ValueError(
            f"{name}={axis} is out of range for x of shape {shape}; use {-ndim} to {ndim - 1}"
        )
    return axis % ndim


def as_op(op: Any, dtype: np.dtype[Any]) -> str:
    if not isinstance(op, str) or op not in OPS:
        raise (ValueError if isinstance(op, str) else TypeError)(
            f"op={reprlib.repr(op)} is not a reduction; use one of {', '.join(map(repr, OPS))}"
        )
    if op == "avg" and dtype.kind in "biu":
        raise ValueError(f"op='avg' would round {dtype}; use 'sum' and divide, or pass floats")
    if op not in ("sum", "avg") and dtype.kind == "c":
        raise ValueError(f"op={op!r} does not take {dtype}; use 'sum' or 'avg' for complex numbers")
    return OPS[OPS.index(op)]  # str() of an enum's member would give its name


def as_sizes(values: Any, name: str, size: int) -> tuple[int, ...]:
    sizes = as_integers(values, name)
    if len(sizes) != size:
        raise ValueError(
            f"{name}={format_numbers(sizes)} has {len(sizes)} lengths; "
            f"give one for each of the {size} ranks"
        )
    if min(sizes) < 0:
        raise ValueError(f"{name}={format_numbers(sizes)} has a negative length; use 0 or more")
    return sizes
