"""The collectives that give a new tensor, and have a gradient.

They are the operators of `mindspore.ops`, and the primitives behind `communication.comm_func`.
Patching their classes also reaches functions and operators that a user imported earlier.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from mindspore import Tensor
from mindspore.common.dtype import _dtype_to_nptype
from mindspore.ops.auto_generate import gen_ops_prim
from mindspore.ops.operations import comm_ops

from collectives import Communicator
from collectives._calls import access
from collectives._calls.arrays import Array
from fakehccl.adapters.mindspore import groups, requests
from fakehccl.adapters.mindspore.eager import gradients, streams
from fakehccl.adapters.mindspore.eager.streams import WaitHandle
from fakehccl.adapters.mindspore.eager.tensors import poisoned, to_array, to_tensor
from fakehccl.adapters.mindspore.mode import Patch
from fakehccl.adapters.mindspore.requests import OperatorCall

__tracebackhide__ = True

_REDUCED = ("int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "complex64")
DTYPES = {
    "AllReduce": _REDUCED,
    "ReduceScatter": _REDUCED,
    "ReduceScatterV": _REDUCED,
    "CollectiveGather": ("int8", "uint8", "int32", "float16", "float32"),
    "CollectiveScatter": ("int8", "int32", "float16", "float32"),
    "Send": ("int8", "int32", "float16", "bfloat16", "float32", "float64"),
}
"""What MindSpore lets these operators take on Ascend. It lets the others take any."""


@contextmanager
def checking(call: OperatorCall) -> Iterator[Communicator]:
    """Check a call's arguments in this block. If it is refused, it still counts as a call."""
    comm = groups.communicator(call.group)
    with access.checking_call(comm, call.kind):
        yield comm


def as_input(name: str, call: OperatorCall, tensor: Any) -> Array:
    array = to_array(tensor)
    if "op" in call.options and array.dtype == bool:
        raise TypeError(f"{name} cannot reduce bool; cast the tensor to int32")
    if name in DTYPES and array.dtype.name not in DTYPES[name]:
        raise TypeError(
            f"MindSpore's {name} takes {', '.join(DTYPES[name])} on Ascend, "
            f"not {array.dtype}; cast the tensor"
        )
    return array.ravel() if call.is_flat else array


def template(shape: Sequence[int], dtype: Any) -> Array:
    return to_array(Tensor(np.zeros(shape, _dtype_to_nptype(dtype))))


def _run(name: str, call: OperatorCall, x: Any, attributes: Mapping[str, Any]) -> Any:
    with checking(call):
        data = as_input(name, call, x)
    result = streams.run(call, data, [x])
    # Where there is no result, MindSpore documents a tensor of these shapes that means nothing.
    if call.kind == "send":
        result = data
    elif result is None:
        result = np.zeros(1, data.dtype)
    elif call.is_flat and call.kind == "all_to_all" and not result.size:
        result = np.zeros((), data.dtype)
    return gradients.attach(to_tensor(result), x, call, attributes)


def _request(primitive: Any, *inputs: object) -> OperatorCall:
    call = requests.OPERATORS[type(primitive).__name__](vars(primitive), *inputs)
    if call.kind in ("send", "recv"):
        return replace(call, options=call.options | {"tag": primitive.sr_tag})
    return call


def _operator(self: Any, x: Any, *inputs: object) -> Any:
    return _run(self.name, _request(self, *inputs), x, vars(self))


def _broadcast(self: Any, tensors: Any) -> tuple[Any, ...]:
    with checking(call := _request(self)):
        if not isinstance(tensors, list | tuple):
            raise TypeError("ops.Broadcast takes a tuple of Tensors: call it with (x,)")
    return tuple(_run(self.name, call, x, vars(self)) for x in tensors)


def _barrier(self: Any) -> None:
    streams.run(OperatorCall("barrier", self.group))


def _receive(self: Any, x: Any = None) -> Any:
    """`x` is not read. If it needs a gradient, the result's is sent back to the peer."""
    call = _request(self)
    result = streams.run(call, template(self.shape, self.dtype))
    return gradients.attach(to_tensor(result), x, call, vars(self))


def _batch(self: Any, tensors: Sequence[Any]) -> tuple[Any, ...]:
    gradients.refuse_recorded(self.name, tensors)
    sends = [kind == "isend" for kind in self.op_types]
    sent = [to_array(tensor) for tensor in tensors if tensor is not None]
    expected = list(map(template, self.receive_shapes, self.receive_dtypes))
    if (len(sent), len(expected)) != (sum(sends), len(sends) - sum(sends)):
        raise ValueError(
            f"BatchISendIRecv has op_types {list(self.op_types)}, but {len(sent)} tensors to send "
            f"and {len(expected)} shapes to receive"
        )
    arrays = [(sent if is_send else expected).pop(0) for is_send in sends]
    calls = requests.batched(self.group, sends, self.remote_ranks)
    waits = [streams.start(*pair, batch=calls) for pair in zip(calls, arrays, strict=True)]
    results = [wait() for wait in waits]
    return tuple(
        to_tensor(np.zeros((), array.dtype) if result is None else result)
        for array, result in zip(arrays, results, strict=True)
    )


def _function(self: Any, x: Any, *inputs: object) -> tuple[Any, WaitHandle]:
    """The last input says whether to return before the result has come."""
    call = _request(self, *inputs)
    with checking(call) as comm:
        data = as_input(self.name, call, x)
    if not inputs[-1]:
        return gradients.attach(to_tensor(streams.run(call, data, [x])), x, call, {}), WaitHandle()
    shape = data.shape
    if call.kind != "all_reduce":
        shape = (call.result_size(comm, data.size) // max(math.prod(shape[1:]), 1), *shape[1:])
    output = gradients.attach(poisoned(shape, data.dtype), x, call, {})
    return output, WaitHandle(streams.start(call, data, [x], [output]))


def _start_receive(
    self: Any, tag: int, src: int, shape: Sequence[int], group: str, dtype: Any
) -> tuple[Any, WaitHandle]:
    like = template(shape, dtype)
    call = OperatorCall("recv", group, {"src": src, "tag": tag})
    output = poisoned(like.shape, like.dtype)
    return output, WaitHandle(streams.start(call, like, (), [output]))


def patches() -> Iterator[Patch]:
    special = {"Broadcast": _broadcast, "Barrier": _barrier, "Receive": _receive}
    for name in requests.OPERATORS:
        if name.startswith("InnerComm"):
            yield getattr(gen_ops_prim, name), "__call__", _function
        else:
            yield getattr(comm_ops, name), "__call__", special.get(name, _operator)
    yield comm_ops.BatchISendIRecv, "__call__", _batch
    yield gen_ops_prim.InnerCommIrecv, "__call__", _start_receive
