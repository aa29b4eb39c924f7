"""Softmax, and the loss that is built on it."""

from typing import Any

import numpy as np

from collectives._calls.arrays import Array
from collectives.kernels.computation import Computation, checked_dims, inexact_dtype, widened
from collectives.kernels.kernel import kernel
from collectives.kernels.rules.notation import numbered, read_rule
from collectives.kernels.rules.rule import Shape


@kernel(inputs=1)
def softmax(x: Shape, axis: int = -1) -> Computation:
    """`exp(x)`, scaled so that it sums to 1 along `axis`, which cannot be cut."""
    dims = checked_dims("softmax", "axis", axis, len(x))
    words = numbered("d", range(len(x)))
    whole = {f"d{dim}": "softmax's axis cannot be cut" for dim in dims}

    def backward(grad: Array, x: Array) -> list[Array]:
        y = _softmax(x, dims)
        return [y * (grad - (grad * y).sum(axis=dims, keepdims=True))]

    rule = read_rule("softmax", f"{words} -> {words}", {"x": x}, whole=whole)
    return Computation(rule, lambda x: _softmax(x, dims), backward, dtype=inexact_dtype)


@kernel(inputs=2)
def softmax_cross_entropy(logits: Shape, labels: Shape) -> Computation:
    """`-sum(labels * log(softmax(logits)))` over the last dim, which cannot be cut.

    The labels are dense, with the shape of the logits. The result has one loss for each row.
    """
    if logits != labels:
        raise ValueError(
            f"softmax_cross_entropy takes dense labels, one-hot for instance, in the logits' "
            f"shape {logits}, but the labels have shape {labels}"
        )
    rule = read_rule(
        "softmax_cross_entropy",
        "... classes, ... classes -> ...",
        {"logits": logits, "labels": labels},
        whole={"classes": "the classes cannot be cut"},
    )

    def forward(logits: Array, labels: Array) -> Any:
        # A class that is masked with -inf and has no weight adds 0, not NaN.
        return -(labels * np.where(labels == 0, 0, _log_softmax(logits))).sum(axis=-1)

    def backward(grad: Array, logits: Array, labels: Array) -> list[Array]:
        each_row = grad[..., None]
        # A row's labels need not add up to 1.
        weight = widened(labels).sum(axis=-1, keepdims=True)
        for_logits = each_row * (_softmax(logits, (-1,)) * weight - labels)
        return [for_logits, -each_row * _log_softmax(logits)]

    return Computation(rule, forward, backward, dtype=inexact_dtype)


def _shifted(x: Array, dims: tuple[int, ...]) -> Any:
    """`x` less its maximum, so that no exponential overflows."""
    x = widened(x)
    return x - x.max(axis=dims, keepdims=True, initial=-np.inf)


def _softmax(x: Array, dims: tuple[int, ...]) -> Any:
    powers = np.exp(_shifted(x, dims))
    return powers / powers.sum(axis=dims, keepdims=True)


def _log_softmax(x: Array) -> Any:
    shifted = _shifted(x, (-1,))
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
