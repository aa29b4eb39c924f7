"""Sums and means over dims."""

import math
from collections.abc import Sequence

import numpy as np

from collectives._calls.arrays import Array
from collectives.kernels.computation import (
    Computation,
    checked_dims,
    inexact_dtype,
    is_floating,
    widened,
)
from collectives.kernels.kernel import kernel
from collectives.kernels.rules.notation import numbered, read_rule
from collectives.kernels.rules.rule import Rule, Shape

Dims = int | Sequence[int] | None


@kernel(inputs=1)
def sum(x: Shape, axis: Dims = None) -> Computation:
    """The sum over one dim, several, or by default all. Cutting them costs an all-reduce."""
    rule, dims = _reduction("sum", x, axis)
    return Computation(
        rule,
        lambda x: (widened(x) if is_floating(x.dtype) else x).sum(axis=dims),
        lambda grad, x: [_spread(grad, dims, x)],
        dtype=lambda dtype: np.zeros(1, dtype).sum().dtype,
    )


@kernel(inputs=1)
def mean(x: Shape, axis: Dims = None) -> Computation:
    """The mean over one dim, several, or by default all. Cutting them costs an all-reduce."""
    rule, dims = _reduction("mean", x, axis)
    # Of the whole array: the ranks' terms are added, and their shards may be uneven.
    count = math.prod(x[dim] for dim in dims)
    return Computation(
        rule,
        lambda x: widened(x).sum(axis=dims) / count,
        lambda grad, x: [_spread(widened(grad) / count, dims, x)],
        dtype=inexact_dtype,
    )


def _reduction(name: str, shape: Shape, axis: Dims) -> tuple[Rule, tuple[int, ...]]:
    every = range(len(shape))
    dims = checked_dims(name, "axis", every if axis is None else axis, len(shape))
    kept = [dim for dim in every if dim not in dims]
    return read_rule(name, f"{numbered('d', every)} -> {numbered('d', kept)}", {"x": shape}), dims


def _spread(grad: Array, dims: tuple[int, ...], x: Array) -> Array:
    return np.broadcast_to(np.expand_dims(grad, dims), x.shape)
