"""Kernels in which each element of the output depends on one element of each input."""

from functools import partial
from typing import Any

import numpy as np

from collectives._calls.arrays import Array
from collectives.kernels.computation import Computation, unbroadcast
from collectives.kernels.kernel import kernel
from collectives.kernels.rules.notation import read_rule
from collectives.kernels.rules.rule import Rule, Shape


@kernel(inputs=2)
def add(a: Shape, b: Shape) -> Computation:
    """`a + b`, broadcast as in numpy. A broadcast dim cannot be cut."""

    def backward(grad: Array, a: Array, b: Array) -> list[Array]:
        return [unbroadcast(grad, a), unbroadcast(grad, b)]

    return Computation(_pairwise("add", a, b), partial(_promoted, np.add), backward)


@kernel(inputs=2)
def mul(a: Shape, b: Shape) -> Computation:
    """`a * b`, broadcast as in numpy. A broadcast dim cannot be cut."""

    def backward(grad: Array, a: Array, b: Array) -> list[Array]:
        return [unbroadcast(grad * b, a), unbroadcast(grad * a, b)]

    return Computation(_pairwise("mul", a, b), partial(_promoted, np.multiply), backward)


@kernel(inputs=1)
def relu(x: Shape) -> Computation:
    """`maximum(x, 0)`. Its gradient at 0 is 0."""
    return Computation(
        read_rule("relu", "... -> ...", {"x": x}),
        lambda x: np.maximum(x, x.dtype.type(0)),
        lambda grad, x: [np.where(x > 0, grad, grad.dtype.type(0))],
    )


def _pairwise(name: str, a: Shape, b: Shape) -> Rule:
    return read_rule(name, "..., ... -> ...", {"a": a, "b": b})


def _promoted(ufunc: np.ufunc, a: Array, b: Array) -> Any:
    # Left to itself, numpy 1 promotes a 0-d array by its value, and int8 + int64 could wrap.
    return ufunc(a, b, dtype=np.result_type(a.dtype, b.dtype))
