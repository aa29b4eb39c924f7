"""Turns what users pass as `x`, `like` and `out` into arrays."""

import reprlib
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.typing import NDArray

from collectives._calls.dtypes import NUMPY_DTYPES, USE_SUPPORTED, is_supported, native
from collectives._diagnostics.format import format_array
from collectives.placeholder import Placeholder

__tracebackhide__ = True

Array = NDArray[Any]

_X87_MANTISSA_BITS, _X87_BYTES = 63, 10


def as_array(value: object, name: str) -> Array | Placeholder:
    """`value` with a supported dtype in this machine's byte order, copied only if it must be."""
    if type(value) is ndarray and value.dtype in NUMPY_DTYPES:
        return value
    if isinstance(value, Placeholder):
        return value
    if value is None:
        raise TypeError(
            f"{name} is None, but every rank states a shape and a dtype; pass an array or, "
            "where its values are not needed, collectives.Placeholder(shape, dtype)"
        )
    _refuse_mask(value, name)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(
            f"{name}={reprlib.repr(value)} is not an array ({error}); pass rows of equal length"
        ) from None
    if not is_supported(native(array.dtype)):
        raise TypeError(
            f"{name}={reprlib.repr(value)} has dtype {array.dtype}; {USE_SUPPORTED}, "
            "or send Python objects with broadcast_object or all_gather_object"
        )
    return array.astype(native(array.dtype), copy=False)


def as_target(out: object, shape: Any, dtype: np.dtype[Any] | None) -> Array:
    """An array that writes through to `out`, which must fit a result of this shape and dtype."""
    # `carray` means writable and contiguous.
    target = out if type(out) is ndarray and out.flags.carray else _writable_view(out)
    if target.shape != shape or target.dtype is not dtype:
        require_fit(target, shape, dtype)
    return target


def require_fit(out: Array | Placeholder, shape: Any, dtype: np.dtype[Any] | None) -> None:
    if out.shape != shape or native(out.dtype) != dtype:
        wanted = format_array(shape, dtype)
        raise (ValueError if out.shape != shape else TypeError)(
            f"out is {format_array(out.shape, out.dtype)}, but the result is {wanted}; "
            "pass an out of that shape and dtype"
        )


def _writable_view(out: object) -> Array:
    if isinstance(out, Placeholder):
        raise TypeError("out is a Placeholder, which cannot be written; pass an array")
    _refuse_mask(out, "out")
    view = np.asarray(out)
    if view is not out and view.ctypes.data != np.asarray(out).ctypes.data:  # each made a copy
        raise TypeError(
            f"out={reprlib.repr(out)} is a {type(out).__name__}, which cannot be written "
            "through; pass a numpy array"
        )
    if not view.flags.writeable:
        raise TypeError("out is read-only; pass a writable array, or omit out=")
    if not view.flags.c_contiguous and overlaps_itself(view):
        raise TypeError(
            f"out has strides {view.strides}, so its elements share memory; pass a copy of it"
        )
    return view


def overlaps_itself(array: Array) -> bool:
    """Whether two elements share memory, as in a broadcast or a sliding window."""
    steps = sorted((abs(s), n) for s, n in zip(array.strides, array.shape, strict=True) if n > 1)
    reach = array.itemsize
    for step, length in steps if array.size else ():
        if step == 0:
            return True
        if step < reach:  # the dims interleave, which only the offsets themselves can judge
            offsets = sum(np.ix_(*(np.arange(n) * s for s, n in steps)), np.zeros((), np.intp))
            return bool((np.diff(np.sort(offsets, None)) < array.itemsize).any())
        reach += step * (length - 1)
    return False


def _refuse_mask(value: object, name: str) -> None:
    if isinstance(value, np.ndarray) and isinstance(value, np.ma.MaskedArray):
        raise TypeError(
            f"{name} is a masked array, whose mask would be lost; "
            f"pass {name}.filled(value), and the mask in a call of its own"
        )


def raw_bits(array: Array) -> Array:
    """A view in which elements are equal only if their bits are: NaN equals itself."""
    size = array.dtype.itemsize
    return array.view(f"u{size}" if size <= 8 else f"V{size}")


def has_padding(dtype: np.dtype[Any] | None) -> bool:
    """Whether elements have unused bytes, as those of x86's 80-bit longdouble do."""
    is_long = dtype is not None and dtype.char in "gG"
    return is_long and np.finfo(np.longdouble).nmant == _X87_MANTISSA_BITS


def clear_padding(array: Array) -> None:
    """Zero the unused bytes, which would hold whatever was there and so differ between runs."""
    if has_padding(array.dtype):
        raw, step = array[..., np.newaxis].view(np.uint8), np.dtype(np.longdouble).itemsize
        for start in range(0, array.itemsize, step):
            raw[..., start + _X87_BYTES : start + step] = 0
