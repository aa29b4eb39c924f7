"""Inputs that differ by rank and position, and their reduction in plain numpy.

Each repeats a short pattern, so that any rank can cheaply work out what it should get.
"""

import functools
from typing import Any

import numpy as np

from collectives._calls.arrays import Array

_PERIOD = 1021  # a prime, so that a block in the wrong place shows
_UFUNCS = {"sum": np.add, "avg": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def pattern_of(rank: int, dtype: np.dtype[Any]) -> Array:
    """Odd integers, or floats near 1 and -1, so that long products do not end as zeros."""
    random = np.random.default_rng(rank)
    if dtype.kind in "iu":
        integers = np.frombuffer(random.bytes(_PERIOD * dtype.itemsize), dtype)
        return np.asarray(integers | 1, dtype)
    floats = random.choice([-1, 1], _PERIOD) * (1 + random.uniform(-0.05, 0.05, _PERIOD))
    return np.asarray(floats, dtype)


@functools.lru_cache(maxsize=1)
def patterns_of(ranks: range, dtype: np.dtype[Any]) -> Array:
    """A row for each rank."""
    return np.stack([pattern_of(rank, dtype) for rank in ranks])


@functools.lru_cache(maxsize=1)
def reduced_pattern(size: int, dtype: np.dtype[Any], op: str) -> Array:
    with np.errstate(all="ignore"):
        total = functools.reduce(_UFUNCS[op], (pattern_of(rank, dtype) for rank in range(size)))
        if op == "avg":
            wide = total.astype(np.float32) if dtype.itemsize == 2 else total
            total = wide / wide.dtype.type(size)
        return total.astype(dtype)


def stretch(pattern: Array, start: int, count: int) -> Array:
    """`count` elements from position `start` of the endless repetition of each row."""
    first = pattern[..., np.arange(start, start + min(count, _PERIOD)) % _PERIOD]
    return np.ascontiguousarray(np.tile(first, -(-count // _PERIOD))[..., :count])
