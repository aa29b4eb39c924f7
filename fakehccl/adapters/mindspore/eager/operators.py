"""MindSpore's collective primitives, run on a `Communicator`.

`ops`, `ops.communication`, `communication.comm_func` and `mint.distributed` all end in these
classes, so patching them also reaches functions and operators that a user imported earlier.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from mindspore import nn, ops
from mindspore.mint.nn.layer import _functions
from mindspore.ops.auto_generate import gen_ops_prim
from mindspore.ops.operations import _grad_ops, _inner_ops, comm_ops

from collectives import Communicator, Work
from fakehccl.adapters.mindspore import refusals
from fakehccl.adapters.mindspore.eager.gradients import refuse_in_gradient
from fakehccl.adapters.mindspore.groups import hccl_name
from fakehccl.adapters.mindspore.eager.tensors import check_outputs, poisoned, to_array, to_tensor, write
from fakehccl.hccl import manage

__tracebackhide__ = True

_COMMUNICATING_PREFIXES = ("DistComm", "InnerComm", "MoeDistribute", "PutMem", "Signal")
_COMMUNICATING_NAMES = (
    *("AllGatherMatmul", "MatmulReduceScatter", "MatmulAllReduceAddRmsNorm"),
    *("CreateSymmetricMemory", "GetMem"),
)


class _Handle:
    """What MindSpore's `CommHandle` waits on. The result reaches the tensors at that moment."""

    def __init__(self, work: Work[Any], outputs: Sequence[Any]) -> None:
        self._work = work
        self._outputs = outputs

    def wait(self) -> None:
        result = self._work.wait()
        outputs, self._outputs = self._outputs, ()
        if outputs:
            ends = np.cumsum([tensor.size for tensor in outputs])
            for tensor, part in zip(outputs, np.split(np.ravel(result), ends[:-1]), strict=True):
                write(tensor, part)


@contextmanager
def _checking(primitive: Any, group: str, kind: str) -> Iterator[Communicator]:
    """Check a call's arguments in this block: if it is refused, it still takes its turn."""
    comm = manage.get_communicator(hccl_name(group))
    with comm._dispatcher.turn(kind):
        refuse_in_gradient(primitive.name)
        yield comm


def _deliver(work: Work[Any], outputs: Sequence[Any], is_async: bool) -> tuple[Any, _Handle]:
    handle = _Handle(work, outputs)
    if not is_async:
        handle.wait()
    return (outputs[0] if outputs else None), handle


def _uneven_sizes(tensors: Sequence[Any]) -> list[int] | None:
    sizes = [tensor.size for tensor in tensors]
    return sizes if len(set(sizes)) > 1 else None


def _gather_into(self: Any, outputs: Any, x: Any, size: int, group: str, is_async: bool) -> Any:
    with _checking(self, group, "all_gather") as comm:
        outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
        data, sizes = to_array(x), _uneven_sizes(outputs)
        check_outputs(outputs, data, sum(sizes) if sizes else data.size * size)
    work = comm.iall_gather(data.ravel() if sizes else data, sizes=sizes)
    return _deliver(work, outputs, is_async)


def _scatter_into(
    self: Any, output: Any, x: Any, size: int, op: str, group: str, is_async: bool
) -> Any:
    with _checking(self, group, "reduce_scatter") as comm:
        if isinstance(x, list | tuple):
            data, sizes = np.concatenate([to_array(part).ravel() for part in x]), _uneven_sizes(x)
        else:
            data, sizes = to_array(x), None
        check_outputs([output], data, sizes[comm.rank] if sizes else data.size // size)
    return _deliver(comm.ireduce_scatter(data, op, sizes=sizes), [output], is_async)


def _reduce_in_place(self: Any, x: Any, op: str, group: str, is_async: bool) -> Any:
    with _checking(self, group, "all_reduce") as comm:
        check_outputs([x], data := to_array(x), data.size)
    return _deliver(comm.iall_reduce(data, op), [x], is_async)


def _broadcast_in_place(self: Any, x: Any, root: int, rank: int, group: str, is_async: bool) -> Any:
    with _checking(self, group, "broadcast") as comm:
        check_outputs([x], data := to_array(x), data.size)
    return _deliver(comm.ibroadcast(data, root), [x], is_async)


def _inputs(primitive: Any, group: str, kind: str, *tensors: Any) -> tuple[Any, ...]:
    """The group's communicator, then each tensor as an array."""
    with _checking(primitive, group, kind) as comm:
        return comm, *map(to_array, tensors)


def _barrier(self: Any, group: str, is_async: bool) -> Any:
    (comm,) = _inputs(self, group, "barrier")
    return _deliver(comm.ibarrier(), [], is_async)


def _reduce_anew(self: Any, x: Any, op: str, group: str, is_async: bool) -> Any:
    comm, data = _inputs(self, group, "all_reduce", x)
    return _deliver(comm.iall_reduce(data, op), [poisoned(data.shape, data)], is_async)


def _gather_anew(self: Any, x: Any, size: int, group: str, is_async: bool) -> Any:
    comm, data = _inputs(self, group, "all_gather", x)
    rows, *rest = data.shape or (1,)
    return _deliver(comm.iall_gather(data), [poisoned((rows * size, *rest), data)], is_async)


def _scatter_anew(self: Any, x: Any, size: int, op: str, group: str, is_async: bool) -> Any:
    comm, data = _inputs(self, group, "reduce_scatter", x)
    work = comm.ireduce_scatter(data, op)
    return _deliver(work, [poisoned((len(data) // size, *data.shape[1:]), data)], is_async)


def _all_reduce_operator(self: Any, x: Any) -> Any:
    comm, data = _inputs(self, self.group, "all_reduce", x)
    return to_tensor(comm.all_reduce(data, self.op))


def _all_gather_operator(self: Any, x: Any) -> Any:
    comm, data = _inputs(self, self.group, "all_gather", x)
    return to_tensor(comm.all_gather(data))


def _reduce_scatter_operator(self: Any, x: Any) -> Any:
    comm, data = _inputs(self, self.group, "reduce_scatter", x)
    return to_tensor(comm.reduce_scatter(data, self.op))


def _broadcast_operator(self: Any, tensors: Any) -> tuple[Any, ...]:
    with _checking(self, self.group, "broadcast") as comm:
        if not isinstance(tensors, list | tuple):
            raise TypeError("ops.Broadcast takes a tuple of Tensors: call it with (x,)")
        arrays = [to_array(tensor) for tensor in tensors]
    return tuple(to_tensor(comm.broadcast(data, self.root_rank)) for data in arrays)


def _barrier_operator(self: Any) -> None:
    _barrier(self, self.group, is_async=False)


_SERVED: dict[type, Callable[..., Any]] = {
    ops.AllReduce: _all_reduce_operator,
    ops.AllGather: _all_gather_operator,
    ops.ReduceScatter: _reduce_scatter_operator,
    ops.Broadcast: _broadcast_operator,
    ops.Barrier: _barrier_operator,
    gen_ops_prim.InnerCommAllReduce: _reduce_anew,
    gen_ops_prim.InnerCommAllGather: _gather_anew,
    gen_ops_prim.InnerCommReduceScatter: _scatter_anew,
    gen_ops_prim.DistCommAllReduce: _reduce_in_place,
    gen_ops_prim.DistCommAllGather: _gather_into,
    gen_ops_prim.DistCommAllGatherIntoTensor: _gather_into,
    gen_ops_prim.DistCommReduceScatter: _scatter_into,
    gen_ops_prim.DistCommReduceScatterTensor: _scatter_into,
    gen_ops_prim.DistCommBroadcast: _broadcast_in_place,
    gen_ops_prim.DistCommBarrier: _barrier,
}


def _communicating_primitives() -> list[type]:
    """Every primitive that talks to other ranks."""
    found = [_inner_ops.SyncBatchNorm, _functions.AllReduce, _functions.AllGather]
    found += [_grad_ops.SyncBatchNormGrad, _grad_ops.NeighborExchangeV2Grad]
    for _, primitive in inspect.getmembers(comm_ops, inspect.isclass):
        if issubclass(primitive, ops.Primitive):
            parameters = inspect.signature(primitive.__init__).parameters
            found += [primitive] if "group" in parameters else []
    for name, primitive in inspect.getmembers(gen_ops_prim, inspect.isclass):
        if name.startswith(_COMMUNICATING_PREFIXES) or name in _COMMUNICATING_NAMES:
            found.append(primitive)
    return found


def patches() -> Iterator[refusals.Patch]:
    for primitive in _communicating_primitives():
        yield primitive, "__call__", _SERVED.get(primitive, refusals.refuse_unserved)
        yield primitive, "__setattr_flag__", True
        yield primitive, "_clone", refusals.refuse_clone
    # PyNative training's usual last step is under ms.jit only for speed.
    reducer = nn.DistributedGradReducer
    yield reducer, "construct", inspect.unwrap(reducer.construct)
