"""Shows tensors to a Communicator as flat arrays, over their own memory where that can be."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from collectives._calls.arrays import Array, overlaps_itself
from collectives._calls.dtypes import bfloat16
from collectives.adapters.torch import private
from collectives.errors import UnsupportedError

_NUMPY_NAMES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64"
_DTYPES = {
    getattr(torch, name): np.dtype(name)
    for name in [*_NUMPY_NAMES.split(), "complex64", "complex128"]
}
_TYPESTRS = {dtype: dtype.str for dtype in _DTYPES.values()}


class _ArrayInterface:
    """A tensor's elements as numpy's array interface gives them.

    `Tensor.numpy()` would leave the storage unresizable, which breaks FSDP2, and numpy 1.26 takes
    DLPack's memory as read-only.
    """

    __slots__ = ("__array_interface__", "storage")

    def __init__(self, tensor: torch.Tensor, storage: torch.UntypedStorage, typestr: str) -> None:
        self.storage = storage  # kept alive for as long as the array is
        if tensor.is_contiguous():
            shape: tuple[int, ...] = (tensor.numel(),)
            strides = None
        else:
            shape = tuple(length for length in tensor.shape if length > 1)
            width = tensor.element_size()
            steps = zip(tensor.shape, tensor.stride(), strict=True)
            strides = tuple(stride * width for length, stride in steps if length > 1)
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "typestr": typestr,
            "shape": shape,
            "strides": strides,
        }


def view(tensor: torch.Tensor, *, reduces: bool, writes: bool) -> Array:
    """An array over the tensor's memory, flat if that is contiguous. Raises if there is none."""
    if type(tensor) is not torch.Tensor:
        tensor = private.awaited(tensor)
    _require_plain(tensor)
    dtype = _DTYPES.get(tensor.dtype)
    if dtype is None and tensor.dtype == torch.bfloat16:
        dtype = bfloat16()
    elif dtype is None:
        if reduces:
            raise UnsupportedError(f"{tensor.dtype} cannot be reduced; convert it to a wider type")
        dtype = np.dtype(f"u{tensor.element_size()}")  # dtypes such as float8 travel as their bits
    if tensor.numel() == 0:
        return np.empty(0, dtype)
    if tensor.is_conj() or tensor.is_neg():
        if writes:
            raise ValueError(
                "a lazily conjugated or negated tensor cannot take a result; "
                "pass tensor.resolve_conj().resolve_neg()"
            )
        tensor = tensor.resolve_conj().resolve_neg()
    if (storage := tensor.untyped_storage()).nbytes() == 0:
        raise ValueError(
            f"the storage of a tensor of shape {tuple(tensor.shape)} has been freed; "
            "if it is a parameter under FSDP2, unshard its module first"
        )
    if typestr := _TYPESTRS.get(dtype):
        array = np.asarray(_ArrayInterface(tensor, storage, typestr))
    else:
        array = np.asarray(_ArrayInterface(tensor, storage, f"|V{dtype.itemsize}")).view(dtype)
    if writes and not array.flags.c_contiguous and overlaps_itself(array):
        raise ValueError(
            f"a tensor with strides {tensor.stride()} cannot take a result, as its elements share "
            "memory; pass tensor.contiguous()"
        )
    return array


def raw_view(tensor: torch.Tensor) -> Array:
    """An array that covers the same bytes as a plain tensor."""
    typestr = f"|V{tensor.element_size()}"
    return np.asarray(_ArrayInterface(tensor, tensor.untyped_storage(), typestr))


def _require_plain(tensor: torch.Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        kind = "nested" if tensor.is_nested else "quantized" if tensor.is_quantized else "sparse"
        raise UnsupportedError(f"this call cannot move {kind} tensors; pass a plain, dense one")
    if not tensor.is_cpu:
        raise UnsupportedError(
            f"fakehccl moves only CPU tensors, and one is on {tensor.device}; pass tensor.cpu()"
        )
    if type(tensor) is not torch.Tensor and private.is_wrapper(tensor):
        raise UnsupportedError(
            f"a group cannot move a {type(tensor).__name__}, which has no memory of its own; "
            "pass the tensor inside it, such as a DTensor's to_local()"
        )


def joined(arrays: Sequence[Array]) -> Array:
    """The arrays' elements one after another: a view of a lone array, if its strides allow."""
    if len(arrays) == 1:
        return arrays[0].reshape(-1)
    return np.concatenate(arrays, axis=None, casting="no")


class Landing:
    """The flat array that takes a result: the tensor's own memory, or a stage on the way there."""

    def __init__(
        self, targets: Sequence[Array], stage: Array | None = None, *, is_staged: bool = False
    ) -> None:
        first = targets[0]
        is_flat = len(targets) == 1 and (first.ndim == 1 or first.flags.c_contiguous)
        is_flat = is_flat and not is_staged
        self._targets = targets
        self._decode: Callable[[Array], Array] | None = None
        self._staged = () if is_flat else targets
        if stage is not None:
            self.array = stage
        elif is_flat:
            self.array = first.reshape(-1)
        else:
            self.array = np.empty(sum(target.size for target in targets), first.dtype)

    def decode_from(
        self, dtype: np.dtype[Any], growth: int, decode: Callable[[Array], Array]
    ) -> None:
        """Take `growth` elements of `dtype` for each, and deliver what `decode` makes of them."""
        self.array = np.empty(growth * self.array.size, dtype)
        self._staged, self._decode = self._targets, decode

    def deliver(self) -> None:
        start, result = 0, self.array if self._decode is None else self._decode(self.array)
        for target in self._staged:
            target[...] = result[start : start + target.size].reshape(target.shape)
            start += target.size
