"""Makes `x.add_(y)` and similar methods change `x`, as they do on Ascend.

The CPU wheel returns the result and leaves `x` as it was, so an optimiser written with them would
never move its weights.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from mindspore import Tensor
from mindspore.graph.api import _pynative_executor

from collectives.errors import UnsupportedError
from fakehccl.adapters.mindspore.eager.gradients import is_recorded
from fakehccl.adapters.mindspore.eager.tensors import to_array, write
from fakehccl.adapters.mindspore.mode import Patch

__tracebackhide__ = True

_METHODS = ("add_", "sub_", "mul_", "div_", "floor_divide_", "remainder_", "exp_")


def _writing_back(name: str) -> Callable[..., Any]:
    compute = getattr(Tensor, name)

    @functools.wraps(compute)
    def method(tensor: Any, *args: object, **kwargs: object) -> Any:
        # The gradient of a product needs the values from before the write.
        before = tensor.copy() if _pynative_executor.requires_grad() else tensor
        result = compute(before, *args, **kwargs).astype(tensor.dtype)
        if result.shape != tensor.shape:
            raise ValueError(f"{name} cannot write shape {result.shape} into {tensor.shape}")
        is_whole = tensor.untyped_storage().nbytes() == tensor.nbytes
        if not tensor.is_contiguous() or (is_recorded(result) and not is_whole):
            raise UnsupportedError(
                f"MindSpore's CPU build cannot apply {name} to this view of another tensor; "
                "compute the result, and assign it to an index of that tensor"
            )
        if is_recorded(result):
            tensor.copy_(result)
        else:
            write([tensor], to_array(result))
        return tensor

    return method


def patches() -> Iterator[Patch]:
    for name in _METHODS:
        yield Tensor, name, _writing_back(name)
