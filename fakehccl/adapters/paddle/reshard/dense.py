"""Reads and allocates Paddle's C++ `DenseTensor`, through its library's exported functions."""

import ctypes
import functools
import math
import os
from collections.abc import Sequence
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import paddle

from collectives._calls.arrays import Array
from fakehccl.adapters.paddle.calls.tensors import array_at, numpy_dtype

MOST_DIMS = 9

# In the order of `phi::DataType`.
_DTYPES = (
    *("UNDEFINED", "BOOL", "UINT8", "INT8", "UINT16", "INT16", "UINT32", "INT32", "UINT64"),
    *("INT64", "FLOAT32", "FLOAT64", "COMPLEX64", "COMPLEX128", "PSTRING", "FLOAT16", "BFLOAT16"),
)


class _Dims(ctypes.Structure):
    _fields_ = (("sizes", c_int64 * MOST_DIMS), ("count", c_int))


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(os.path.join(os.path.dirname(paddle.__file__), "libs", "libphi_core.so"))


@functools.cache
def _function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((name, library()))


def dtype_of(tensor: int) -> int:
    return int(_function("_ZNK3phi11DenseTensor5dtypeEv", c_int, c_void_p)(tensor))


def shape_of(tensor: int) -> tuple[int, ...]:
    dims = _Dims.from_address(_function("_ZNK3phi11DenseTensor4dimsEv", c_void_p, c_void_p)(tensor))
    return tuple(dims.sizes[: max(dims.count, 0)])


def read(tensor: int) -> Array:
    """An array over the tensor's memory."""
    shape, dtype = shape_of(tensor), numpy_dtype(_DTYPES[dtype_of(tensor)])
    count, address = math.prod(shape), 0
    if count:
        # Asking such a tensor for its data would throw, which ends the process.
        if not _function("_ZNK3phi11DenseTensor11initializedEv", c_bool, c_void_p)(tensor):
            raise ValueError(f"a reshard would send a tensor of shape {shape} that has no data")
        address = _function("_ZNK3phi11DenseTensor4dataEv", c_void_p, c_void_p)(tensor)
    return array_at(address, count, dtype).reshape(shape)


def allocate(context: int, tensor: int, shape: Sequence[int], dtype: int) -> Array:
    """Give the tensor memory for `shape`, and return an array over it."""
    dims = _Dims((c_int64 * MOST_DIMS)(*shape), len(shape))
    resize = _function("_ZN3phi11DenseTensor6ResizeERKN6common4DDimE", c_void_p, c_void_p, c_void_p)
    resize(tensor, ctypes.addressof(dims))
    name = "_ZNK3phi13DeviceContext5AllocEPNS_10TensorBaseENS_8DataTypeEmbb"
    alloc = _function(name, c_void_p, c_void_p, c_void_p, c_int, c_size_t, c_bool, c_bool)
    alloc(context, tensor, dtype, 0, False, False)
    return read(tensor)


def read_ranks(vector: int) -> tuple[int, ...]:
    """A `std::vector<int64_t>`, which starts with pointers to its first element and its end."""
    first, end = (c_size_t * 2).from_address(vector)
    return tuple((c_int64 * ((end - first) // 8)).from_address(first))
