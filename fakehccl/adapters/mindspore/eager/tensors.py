"""Between MindSpore's tensors and numpy's arrays."""

import ctypes
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from mindspore import Tensor, bfloat16
from mindspore.graph.api import _pynative_executor

from collectives._calls.arrays import Array
from collectives.errors import UnsupportedError

__tracebackhide__ = True


def to_array(tensor: Any) -> Array:
    if not hasattr(tensor, "asnumpy"):
        raise TypeError(f"a MindSpore collective takes a Tensor, not {type(tensor).__name__}")
    array: Array = tensor.asnumpy()
    return array.view(ml_dtypes.bfloat16) if tensor.dtype == bfloat16 else array


def to_tensor(result: Any) -> Any:
    """Copy a result. A lone rank's `Placeholder` raises here, as a tensor must have values."""
    return Tensor(np.array(result))


def poisoned(shape: Sequence[int], dtype: np.dtype[Any]) -> Any:
    """A tensor for values that are not there. All bits set is NaN in every float type."""
    return to_tensor(np.full((*shape, dtype.itemsize), 0xFF, np.uint8).view(dtype)[..., 0])


def check_outputs(tensors: Sequence[Any], dtype: np.dtype[Any], count: int) -> None:
    """Check that `tensors` together can take `count` elements of `dtype`."""
    dtypes = {to_array(tensor).dtype for tensor in tensors}
    held = sum(tensor.size for tensor in tensors)
    if held != count or dtypes != {dtype}:
        raise ValueError(
            f"the output holds {held} elements of {', '.join(map(str, dtypes))}, "
            f"but the result is {count} of {dtype}"
        )
    if not all(tensor.is_contiguous() for tensor in tensors):
        raise UnsupportedError(
            "HCCL writes a result into one block of memory, so a transpose or a strided slice "
            "cannot take it; pass a contiguous tensor"
        )


def write(tensors: Sequence[Any], result: Any) -> None:
    """Fill contiguous tensors in turn, as HCCL would: past autograd, and seen by every view."""
    flat, start = np.ascontiguousarray(result).ravel(), 0
    _pynative_executor.sync()  # queued operators may still read the old values
    for tensor in tensors:
        part = flat[start : start + tensor.size]
        start += tensor.size
        if part.size:
            ctypes.memmove(tensor.data_ptr(), part.ctypes.data, part.nbytes)
