"""Refuses what would crash MindSpore's CPU build, or give wrong values in silence."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any, NoReturn

from mindspore import ops
from mindspore.mint.distributed import distributed
from mindspore.mint.nn.layer import _functions
from mindspore.ops import functional_overload
from mindspore.ops.auto_generate import gen_ops_prim
from mindspore.ops.function import comm_func
from mindspore.ops.operations import _grad_ops, _inner_ops, comm_ops

from collectives.errors import UnsupportedError
from fakehccl.adapters.mindspore.mode import Patch

__tracebackhide__ = True

_COMMUNICATING_PREFIXES = ("DistComm", "InnerComm", "MoeDistribute", "PutMem", "Signal")
_COMMUNICATING_NAMES = (
    *("AllGatherMatmul", "MatmulReduceScatter", "MatmulAllReduceAddRmsNorm"),
    *("CreateSymmetricMemory", "GetMem"),
)


@functools.cache
def communicating_primitives() -> list[Any]:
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


def _refuse_primitive(primitive: Any, *args: object, **kwargs: object) -> NoReturn:
    _refuse(primitive.name)


def _refuse(name: str, /, *args: object, **kwargs: object) -> NoReturn:
    raise UnsupportedError(
        f"fakehccl does not serve MindSpore's {name}. Write it with the plain collectives of "
        "mindspore.ops, such as AllGather, ReduceScatter, AllReduce and AlltoAllV, which have "
        "values and gradients here"
    )


def _refuse_sync_batch_norm(*args: object, **kwargs: object) -> NoReturn:
    raise UnsupportedError(
        "fakehccl does not serve the training of MindSpore's SyncBatchNorm over several ranks, "
        "as the CPU has no kernels for it. Use BatchNorm2d for each rank's own statistics, or add "
        "the statistics up with ops.AllReduce, which has values and gradients here"
    )


def _refuse_store(*args: object, **kwargs: object) -> NoReturn:
    raise UnsupportedError(
        "fakehccl does not serve MindSpore's TCPStore: call init_process_group() with no "
        "init_method and no store"
    )


def patches() -> Iterator[Patch]:
    """Those that we serve are patched again afterwards."""
    for primitive in communicating_primitives():
        yield primitive, "__call__", _refuse_primitive
    # The layers of nn and mint.nn call these only to train in a group of several ranks.
    for inner in (_inner_ops.SyncBatchNorm, _functions._SyncBatchNorm):
        yield inner, "__call__", _refuse_sync_batch_norm
    for module in (comm_func, distributed):
        yield module, "TCPStoreClient", _refuse_store
    # These two go straight to C++, past their primitives.
    for name in ("all_gather_matmul", "matmul_reduce_scatter"):
        yield functional_overload, f"_{name}_instance", functools.partial(_refuse, name)
