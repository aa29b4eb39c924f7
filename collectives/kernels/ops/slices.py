"""Kernels that take arrays apart and join them. As in MindSpore, the dim concerned is whole."""

import builtins
from collections.abc import Sequence
from typing import Any

import numpy as np

from collectives._calls.arguments import as_integer
from collectives._calls.arrays import Array
from collectives.kernels.computation import Computation, checked_dims
from collectives.kernels.kernel import ListKernel, kernel
from collectives.kernels.rules.notation import output_name
from collectives.kernels.rules.rule import Rule, Shape, Term

_ALL = builtins.slice(None)


@kernel(inputs=1)
def slice(x: Shape, index: Any) -> Computation:
    """`x[index]`, for integers, slices, None and `...`. Only dims that are taken whole can be cut.

    last = kernels.slice(x, np.s_[:, -1])  # or x[:, -1]
    """
    entries = _one_entry_for_each_dim(x, index)
    shape = np.broadcast_to(False, x)[(*entries, ...)].shape
    factors, dims = _factors(x), iter(range(len(x)))
    local: list[Any] = []
    output: list[str | None] = []
    for entry in entries:
        dim = -1 if entry is None else next(dims)
        is_slice = isinstance(entry, builtins.slice)
        is_whole = is_slice and range(x[dim])[entry] == range(x[dim])
        local.append(_ALL if is_whole else entry)
        if is_slice or entry is None:
            output.append(factors[dim] if is_whole else None)

    def backward(grad: Array, x: Array) -> list[Array]:
        spread = np.zeros(x.shape, grad.dtype)
        spread[tuple(local)] = grad
        return [spread]

    whole = tuple((f, "a dim that is sliced cannot be cut") for f in factors if f not in output)
    terms = (Term("x", x, factors),), (Term("the output", shape, tuple(output)),)
    return Computation(Rule("slice", *terms, factors, whole), lambda x: x[tuple(local)], backward)


@kernel(inputs=1)
def split(x: Shape, sections: int | Sequence[int], axis: int = 0) -> Computation:
    """A tuple of the parts of `x` along `axis`, which cannot be cut.

    As in numpy, `sections` is a number of equal parts, or the rising indices at which to split.

        q, k, v = kernels.split(qkv, 3, axis=-1)
    """
    dim = _one_dim("split", axis, len(x))
    edges = _edges(sections, x[dim])
    factors = _factors(x)
    outputs = tuple(
        Term(
            output_name(index, len(edges) - 1),
            _with(x, dim, length),
            _with(factors, dim, None),
        )
        for index, length in enumerate(np.diff(edges).tolist())
    )
    whole = ((factors[dim], "the dim that is split cannot be cut"),)
    return Computation(
        Rule("split", (Term("x", x, factors),), outputs, factors, whole),
        lambda x: np.split(x, edges[1:-1], dim) if len(outputs) > 1 else x,
        lambda *arrays: [np.concatenate(arrays[:-1], dim)],
        returns_tuple=True,
    )


@kernel(inputs=1, kind=ListKernel)
def concatenate(arrays: Sequence[Shape], axis: int = 0) -> Computation:
    """A list of arrays joined along `axis`, which cannot be cut.

    both = kernels.concatenate([left, right], axis=1)
    """
    first = arrays[0]
    dim = _one_dim("concatenate", axis, len(first))
    for index, shape in enumerate(arrays):
        if len(shape) != len(first) or _with(shape, dim, 0) != _with(first, dim, 0):
            raise ValueError(
                f"concatenate: arrays[0] has shape {first} and arrays[{index}] has {shape}, "
                f"but they may differ only along axis {axis}"
            )
    factors, edges = _factors(first), np.cumsum([shape[dim] for shape in arrays]).tolist()
    joined = tuple(f"joined{index}" for index in range(len(arrays)))
    rule = Rule(
        "concatenate",
        tuple(
            Term(f"arrays[{index}]", shape, _with(factors, dim, joined[index]))
            for index, shape in enumerate(arrays)
        ),
        (Term("the output", _with(first, dim, edges[-1]), _with(factors, dim, None)),),
        (*factors[:dim], *factors[dim + 1 :], *joined),
        tuple((factor, "the dim that is joined cannot be cut") for factor in joined),
    )
    return Computation(
        rule,
        lambda *arrays: np.concatenate(arrays, dim),
        lambda grad, *arrays: np.split(grad, edges[:-1], dim),
    )


def _factors(shape: Shape) -> tuple[str, ...]:
    return tuple(f"d{dim}" for dim in range(len(shape)))


def _with(values: tuple[Any, ...], dim: int, value: object) -> tuple[Any, ...]:
    return (*values[:dim], value, *values[dim + 1 :])


def _one_dim(name: str, axis: int, ndim: int) -> int:
    return checked_dims(name, "axis", as_integer(axis, f"{name}'s axis"), ndim)[0]


def _edges(sections: Any, length: int) -> list[int]:
    if np.iterable(sections):
        edges = [0, *(as_integer(edge, "each of split's sections") for edge in sections), length]
        if edges != sorted(edges):
            raise ValueError(f"split: the indices {sections} must rise, from 0 to at most {length}")
        return edges
    count = as_integer(sections, "split's sections")
    if count < 1 or length % count:
        raise ValueError(f"split: a dim of length {length} cannot be split in {count} equal parts")
    return [index * length // count for index in range(count + 1)]


def _one_entry_for_each_dim(shape: Shape, index: Any) -> list[Any]:
    """`index` with `...` and missing dims spelled out as whole slices."""
    entries = list(index) if isinstance(index, tuple) else [index]
    for entry in entries:
        is_integer = isinstance(entry, int | np.integer) and not isinstance(entry, bool)
        if not (is_integer or entry is None or entry is ... or isinstance(entry, builtins.slice)):
            raise TypeError(
                f"slice takes integers, slices, None and ..., not {type(entry).__name__}; "
                "for rows by an array of indices use embedding_lookup, and for a shard .local"
            )
    np.broadcast_to(False, shape)[tuple(entries)]  # numpy's errors for a bad index
    missing = len(shape) - sum(entry is not None and entry is not ... for entry in entries)
    at = entries.index(...) if ... in entries else len(entries)
    return [*entries[:at], *[_ALL] * missing, *entries[at + 1 :]]
