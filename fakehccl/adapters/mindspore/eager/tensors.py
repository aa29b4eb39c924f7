"""Between MindSpore's tensors and numpy's arrays."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from mindspore import Tensor, bfloat16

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


def poisoned(shape: tuple[int, ...], like: Array) -> Any:
    """A tensor for a result that has not arrived. All bits set is NaN in every float type."""
    return to_tensor(np.full((*shape, like.itemsize), 0xFF, np.uint8).view(like.dtype)[..., 0])


def check_outputs(tensors: Sequence[Any], like: Array, count: int) -> None:
    """Check that `tensors` together can take `count` elements of `like`'s dtype."""
    dtypes = {to_array(tensor).dtype for tensor in tensors}
    held = sum(tensor.size for tensor in tensors)
    if held != count or dtypes != {like.dtype}:
        raise ValueError(
            f"the output holds {held} elements of {', '.join(map(str, dtypes))}, "
            f"but the result is {count} of {like.dtype}"
        )
    for tensor in tensors:
        is_part = tensor.storage_offset() or tensor.untyped_storage().nbytes() > tensor.nbytes
        if is_part or not tensor.is_contiguous():  # the write would be lost without a word
            raise UnsupportedError(
                "MindSpore's CPU build cannot write a collective's result into a slice or a "
                "transpose of another tensor; pass a tensor of its own"
            )


def write(tensor: Any, result: Any) -> None:
    tensor.copy_(to_tensor(np.reshape(result, tensor.shape)))
