"""What would open sockets, crash the process or answer as a world of one."""

import importlib
from collections.abc import Callable, Iterator
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import _C_ops, _legacy_C_ops
from paddle.base import core
from paddle.distributed import collective, fleet, parallel_with_gloo
from paddle.distributed.auto_parallel.static.engine import Engine
from paddle.distributed.fleet.base.role_maker import Gloo, PaddleCloudRoleMaker
from paddle.distributed.fleet.meta_optimizers.meta_optimizer_base import MetaOptimizerBase
from paddle.distributed.rpc import rpc
from paddle.jit.dy2static.pir_partial_program import PartialProgramLayer

from fakehccl.adapters.paddle.patching import Patch, refusal

__tracebackhide__ = True

_STAY_DYNAMIC = "run the model in dynamic mode"

_OPERATORS = {
    "use the functions of paddle.distributed, outside any to_static": (
        "all_to_all barrier broadcast broadcast_ c_allgather c_allreduce_sum c_allreduce_sum_ "
        "c_broadcast c_broadcast_ c_concat c_reducescatter c_scatter c_split dist_concat "
        "mp_allreduce_sum mp_allreduce_sum_ p_recv p_recv_array p_send p_send_array "
        "partial_allgather partial_allgather_ partial_recv partial_send recv_v2 reduce reduce_ "
        "reduce_scatter send_v2 all_gather all_reduce all_reduce_ c_softmax_with_cross_entropy"
    ),
    "route tokens with alltoall_single": "global_gather global_scatter",
    "use ParallelCrossEntropy": "c_softmax_with_multi_label_cross_entropy",
    "use BatchNorm": "sync_batch_norm sync_batch_norm_",
    "it has no CPU kernel, so use ParallelCrossEntropy": "margin_cross_entropy",
}


def patches() -> Iterator[Patch]:
    """These come first, so an operator that another module serves is served."""
    for remedy, names in _OPERATORS.items():
        for name in names.split():
            for owner in (_C_ops, _legacy_C_ops):
                if hasattr(owner, name):
                    yield Patch(owner, name, refusal(f"Paddle's operator {name}", remedy))
    yield Patch(_C_ops, "class_center_sample", _on_one_rank(_C_ops.class_center_sample))

    launcher = importlib.import_module("paddle.distributed.launch.main")
    launch = refusal("Paddle's launcher", "use `fakehccl run -n N script.py` in its place")
    yield Patch(launcher, "Context", launch)
    yield Patch(Engine, "__init__", refusal("dist.to_static, or an Engine,", _STAY_DYNAMIC))
    yield Patch(MetaOptimizerBase, "__init__", refusal("fleet's static graph mode", _STAY_DYNAMIC))
    yield Patch(collective, "_init_parallel_env", refusal("static graph mode", _STAY_DYNAMIC))
    yield Patch(core.ProcessGroupGloo, "create", refusal("ProcessGroupGloo", "use new_group"))

    run = PartialProgramLayer.call_run_impl_with_hook
    yield Patch(PartialProgramLayer, "call_run_impl_with_hook", _on_plain_tensors(run))

    streams = refusal(
        "a device's stream or event", "leave it out, as the CPU runs each operator at once"
    )
    for owner in (paddle.device, paddle.device._self, paddle.device.cuda):
        for name in ("Stream", "Event"):
            yield Patch(getattr(owner, name), "__init__", streams)
        yield Patch(owner, "current_stream", streams)

    gloo = refusal("gloo_init_parallel_env", "use init_parallel_env and barrier")
    yield Patch(dist, "gloo_init_parallel_env", gloo)
    yield Patch(parallel_with_gloo, "Manager", gloo)
    yield Patch(Gloo, "init", refusal("PADDLE_WITH_GLOO", "leave it out"))
    for name in ("barrier", "all_reduce", "all_gather"):
        what = f"fleet's {name} between workers (fleet.util, fleet.barrier_worker)"
        yield Patch(Gloo, name, refusal(what, f"use paddle.distributed.{name}"))

    remote = refusal("paddle.distributed.rpc", "use send_object_list and recv_object_list")
    yield Patch(importlib.import_module(rpc.__package__), "init_rpc", remote)
    yield Patch(core, "TCPStore", refusal("TCPStore", "use broadcast_object_list"))
    servers = refusal("fleet's parameter server mode", "pass is_collective=True to fleet.init")
    for name in ("init_server", "run_server", "init_worker"):
        yield Patch(fleet, name, servers)
    yield Patch(PaddleCloudRoleMaker, "_ps_env", servers)


def _on_plain_tensors(run: Callable[..., Any]) -> Callable[..., Any]:
    """A compiled function would take a rank's shard for the whole tensor."""
    refuse = refusal("paddle.jit.to_static over distributed tensors", _STAY_DYNAMIC)

    def call(layer: Any, inputs: Any, parameters: Any, *more: Any) -> Any:
        is_plain = not any(tensor.is_dist() for tensor in (*inputs, *parameters))
        return (run if is_plain else refuse)(layer, inputs, parameters, *more)

    return call


def _on_one_rank(sample: Callable[..., Any]) -> Callable[..., Any]:
    refuse = refusal("class_center_sample over several ranks", "pass group=False")

    def call(
        label: Any, classes: int, samples: int, ring: int, rank: int, size: int, *more: Any
    ) -> Any:
        return (sample if size == 1 else refuse)(label, classes, samples, ring, rank, size, *more)

    return call
