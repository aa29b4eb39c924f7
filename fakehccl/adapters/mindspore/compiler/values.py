"""Tensors that a compiled graph would have computed. They have a shape and a dtype, no values."""

import functools
from collections.abc import Iterator
from typing import Any, NoReturn

import mindspore as ms
import numpy as np
from mindspore.common.dtype import _pytype_to_dtype
from mindspore.common.initializer import Initializer

from collectives.errors import PlaceholderError
from fakehccl.adapters.mindspore.compiler.mindir import Spec
from fakehccl.adapters.mindspore.eager.tensors import poisoned, to_array
from fakehccl.adapters.mindspore.mode import Patch

__tracebackhide__ = True

# MindSpore hands every operator on a tensor that has `__fallback__` to that method.
_READERS = (
    *("__fallback__", "asnumpy", "numpy", "tolist", "item", "get_bytes", "__array__", "__dlpack__"),
    *("__bool__", "__int__", "__float__", "__index__", "__getitem__", "__iter__", "__format__"),
    *(f"__r{name}__" for name in ("add", "sub", "mul", "truediv", "matmul", "pow")),
)
UNKNOWN = Spec((-1,), np.dtype(np.float32))


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    raise PlaceholderError(
        "this tensor has no values: it is a result of a graph that was compiled for Ascend, or a "
        "parameter that such a graph updates, and with compiler=True no graph of that kind runs. "
        "Shapes, dtypes and layouts can be read, and so can parameters before the first step."
    )


def _is_missing(value: object) -> bool:
    return getattr(type(value), "__fallback__", None) is _refuse


def refuse_missing(*arguments: object) -> None:
    if any(map(_is_missing, arguments)):
        _refuse()


def _describe(tensor: Any) -> str:
    return f"Tensor(shape={list(tensor.shape)}, dtype={tensor.dtype}, value=<not computed>)"


@functools.cache
def _without_values(base: Any) -> Any:
    def set_data(self: Any, *args: object, **kwargs: object) -> Any:
        self.__class__ = base  # it has values again, as after loading a checkpoint
        return self.set_data(*args, **kwargs)

    members: dict[str, Any] = dict.fromkeys(_READERS, _refuse)
    if issubclass(base, ms.Parameter):
        members |= {"set_data": set_data, "__format__": base.__format__}
    else:
        members |= {"__repr__": _describe, "__str__": _refuse}
    return type(base)(base.__name__, (base,), members)


def result(kind: Any) -> Any:
    """What a graph with outputs of this type returns."""
    if isinstance(kind, Spec):
        shape = [None if length < 0 else length for length in kind.shape]
        dtype = ms.bfloat16 if kind.dtype.name == "bfloat16" else _pytype_to_dtype(kind.dtype.type)
        # With an initialiser, it takes no memory.
        init = None if None in shape or 0 in shape else _REFUSING
        return _without_values(ms.Tensor)(shape=shape, dtype=dtype, init=init)
    return None if kind is None else type(kind)(map(result, kind))


def forget(parameter: Any) -> None:
    """A step would have changed this parameter, so the values that it holds are out of date."""
    if not _is_missing(parameter):
        if not parameter.has_init:  # a graph for the CPU would read it in C++, past any refusal
            parameter.assign_value(poisoned(parameter.shape, to_array(parameter).dtype))
        parameter.__class__ = _without_values(parameter.__class__)


def patches() -> Iterator[Patch]:
    initialize, set_data = ms.Tensor.__init__, ms.Parameter.set_data

    def copy(tensor: Any, input_data: object = None, *args: object, **kwargs: object) -> None:
        refuse_missing(input_data)
        initialize(tensor, input_data, *args, **kwargs)

    @functools.wraps(set_data)
    def assign(parameter: Any, data: object, *args: object, **kwargs: object) -> Any:
        if not _is_missing(data):
            return set_data(parameter, data, *args, **kwargs)
        forget(parameter)
        return parameter

    yield ms.Tensor, "__init__", copy
    yield ms.Parameter, "set_data", assign


_REFUSING = type("Refusing", (Initializer,), {"_initialize": _refuse})()
