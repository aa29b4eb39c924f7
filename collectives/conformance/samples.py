"""The arrays that the checks send, and how they compare what comes back."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from collectives._calls.arrays import Array
from collectives._calls.dtypes import bfloat16

__tracebackhide__ = True

DTYPES: list[np.dtype[Any]] = [
    *map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]),
    *map(np.dtype, ["f2", "f4", "f8", "c8", "c16"]),
    bfloat16(),
]


def sample(rank: int, shape: tuple[int, ...], dtype: DTypeLike = "float32") -> Array:
    """Values that differ by rank and by position, and whose sums depend on the order."""
    generator, kind = np.random.default_rng(rank), np.dtype(dtype).kind
    if kind == "b":
        return np.asarray(generator.random(shape) < 0.5)
    if kind in "iu":
        return np.asarray(generator.integers(-(2**62), 2**62, shape)).astype(dtype)
    real, imaginary = generator.normal(size=(2, *shape)) * 4.0 ** generator.integers(-2, 3, shape)
    return np.asarray(real + 1j * imaginary if kind == "c" else real).astype(dtype)


def samples(size: int, shape: tuple[int, ...], dtype: DTypeLike = "float32") -> list[Array]:
    return [sample(rank, shape, dtype) for rank in range(size)]


def uneven_sizes(size: int) -> list[int]:
    """Lengths of which some are 0."""
    return [(2 * rank + 2) % 4 + rank // 2 % 2 for rank in range(size)]


def expect(got: object, wanted: Any, what: str) -> None:
    """`got` must be None if `wanted` is, and else an array with the same bits."""
    if wanted is None:
        if got is not None:
            raise AssertionError(f"{what} gave {got!r} instead of None")
        return
    wanted = np.asarray(wanted)
    if not (
        isinstance(got, np.ndarray)
        and (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        and got.tobytes() == wanted.tobytes()
    ):
        raise AssertionError(f"{what} gave\n{got!r}\ninstead of\n{wanted!r}")


def expect_equal(got: object, wanted: object, what: str) -> None:
    if got != wanted:
        raise AssertionError(f"{what} gave {got!r} instead of {wanted!r}")
