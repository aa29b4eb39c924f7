"""Shows Paddle's tensors to a Communicator as flat arrays over their own memory."""

from typing import Any

import numpy as np
from paddle import Tensor
from paddle.base import core

from collectives._calls.arrays import Array
from collectives._calls.dtypes import bfloat16
from collectives.errors import UnsupportedError

__tracebackhide__ = True


class _Memory:
    def __init__(self, address: int, count: int, width: int, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "typestr": f"|V{width}",
            "shape": (count,),
        }


def array_at(address: int, count: int, dtype: np.dtype[Any], owner: object = None) -> Array:
    """`count` elements at `address`. The array keeps `owner` alive."""
    if count == 0:
        return np.empty(0, dtype)
    return np.asarray(_Memory(address, count, dtype.itemsize, owner)).view(dtype)


def numpy_dtype(name: str) -> np.dtype[Any]:
    """From the name of one of Paddle's, such as FLOAT32."""
    if name.startswith("FLOAT8"):
        raise UnsupportedError(f"{name.lower()} tensors are not served; view them as uint8")
    return bfloat16() if name == "BFLOAT16" else np.dtype(name.lower())


def view(tensor: Tensor) -> Array:
    """The tensor's elements, or a refusal that says why they cannot be moved."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"a {type(tensor).__name__} is no Tensor; pass paddle.to_tensor() of it")
    if tensor.is_dist():
        raise UnsupportedError(
            "a collective cannot take a distributed tensor; change its layout with dist.reshard"
        )
    if not tensor.is_dense():
        raise UnsupportedError("sparse tensors are not served; pass a dense one")
    dtype, count = numpy_dtype(tensor.dtype.name), tensor._numel()
    if count == 0:
        return np.empty(0, dtype)
    if not tensor._is_initialized():
        raise ValueError(f"the memory of a tensor of shape {tensor.shape} has been freed")
    if not tensor.is_contiguous():
        raise ValueError(
            f"a tensor of shape {tensor.shape} and strides {tensor.get_strides()} is not "
            "contiguous, which Paddle's process groups refuse; pass tensor.contiguous()"
        )
    # Fleet frees and rebinds tensors while calls on them are pending.
    owner = core.DenseTensor()
    owner._share_data_with(tensor.get_tensor())
    return array_at(tensor.data_ptr(), count, dtype, owner)
