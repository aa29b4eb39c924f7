"""The one definition of a reduction, shared by every backend."""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from collectives._calls.arrays import Array, clear_padding, has_padding

Combine = Callable[[Array, Array, Array], object]
"""Reduces two arrays into a third."""

_MANY_PARTS, _SHORT_PART = 16, 32

# Overflow and NaN are results like any other, so they must not warn or raise. `np.errstate` would
# cost several times as much as folding a few elements.
if np.lib.NumpyVersion(np.__version__).major >= 2:
    _no_errors = contextvars.Context()  # numpy 2 keeps its error state in the context
    _no_errors.run(np.seterr, all="ignore")

    def _ignoring_errors(ufunc: np.ufunc) -> Combine:
        # Threads cannot share a context.
        return lambda left, right, out: _no_errors.copy().run(ufunc, left, right, out=out)

else:
    _NO_ERRORS = [np.getbufsize(), 0, None]

    def _ignoring_errors(ufunc: np.ufunc) -> Combine:
        return lambda left, right, out: ufunc(left, right, out, extobj=_NO_ERRORS)


# On bool, numpy's add and maximum are `or`, and its multiply and minimum are `and`.
_COMBINE: dict[str | None, Combine] = {
    "sum": _ignoring_errors(np.add),
    "avg": _ignoring_errors(np.add),
    "prod": _ignoring_errors(np.multiply),
    "max": _ignoring_errors(np.maximum),
    "min": _ignoring_errors(np.minimum),
}


def fold(parts: Sequence[Array], op: str | None, out: Array) -> None:
    """Reduce arrays from left to right, in their dtype. Backends use this to give the same bits.

    Args:
        parts: one array for each rank, in rank order, all of one shape and dtype.
        op: "sum", "prod", "max", "min" or "avg".
        out: takes the result. It may be the first or the second part, and must not overlap a
            later one.

    >>> out = np.empty(2)
    >>> collectives.fold([np.array([1.0, 5.0]), np.array([3.0, 2.0])], "max", out)
    >>> out.tolist()
    [3.0, 5.0]
    """
    try:
        combine = _COMBINE[op]
    except KeyError:
        raise ValueError(f"op={op!r} is not a reduction; use one of {list(_COMBINE)}") from None
    size = len(parts)
    if size == 1:
        out[...] = parts[0]
    else:
        combine(parts[0], parts[1], out)
        if size > 2:
            # numpy is three times slower on a single element that is both an input and the output.
            total, spare = out, out.copy() if out.size == 1 else out
            for part in parts[2:]:
                combine(total, part, spare)
                total, spare = spare, total
            if total is not out:
                out[...] = total
        if op == "avg":
            divide(out, size)
    if out.itemsize > 8:
        clear_padding(out)


def fold_flat(parts: Sequence[Any], op: str | None, out: Array) -> None:
    """`fold` for flat and contiguous parts, which is quicker if they are many and short.

    Only the sign and payload of a NaN may differ, which no reduction specifies.
    """
    are_short = 0 < out.size <= _SHORT_PART and len(parts) >= _MANY_PARTS
    if are_short and op == "sum" and not has_padding(out.dtype):
        table = np.frombuffer(b"".join(parts), out.dtype).reshape(len(parts), out.size)
        with np.errstate(all="ignore"):  # unlike `reduce`, `accumulate` must add in order
            out[...] = np.add.accumulate(table, dtype=out.dtype)[-1]
    else:
        fold(parts, op, out)


def fold_of_two(op: str, dtype: np.dtype[Any]) -> Combine:
    """What `fold` does with two parts, chosen once for a call that is repeated."""
    if op == "avg" or has_padding(dtype):
        return lambda left, right, out: fold((left, right), op, out)
    return _COMBINE[op]


def divide(total: Array, size: int) -> None:
    """Turn a sum into the average, in place."""
    with np.errstate(all="ignore"):
        if total.itemsize == 2:  # a 16-bit float cannot hold every size exactly
            total[...] = total.astype(np.float32) / np.float32(size)
        else:
            np.divide(total, total.dtype.type(size), total)
