"""Every private name of PyTorch's that the adapters use. A new release can break only this file."""

import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import torch

from collectives.errors import UnsupportedError

if TYPE_CHECKING:  # torch.distributed exports these only at run time
    from torch._C._distributed_c10d import HashStore as HashStore
    from torch._C._distributed_c10d import Store as Store
    from torch._C._distributed_c10d import TCPStore as TCPStore
else:
    from torch.distributed import HashStore, Store, TCPStore  # noqa: F401

__tracebackhide__ = True

TESTED_VERSION = "2.13.0"

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class Name:
    """An attribute, or a dotted path of them, in one of torch's modules."""

    module: str
    path: str

    @property
    def is_imported(self) -> bool:
        return self.module in sys.modules

    def get(self) -> Any:
        return self._follow(self.path.split("."))

    def set(self, value: object) -> None:
        *parents, last = self.path.split(".")
        setattr(self._follow(parents), last, value)

    def __call__(self, *args: Any) -> Any:
        return self.get()(*args)

    @contextmanager
    def replaced(self, value: object) -> Iterator[None]:
        original = self.get()
        self.set(value)
        try:
            yield
        finally:
            self.set(original)

    def _follow(self, attributes: list[str]) -> Any:
        try:
            found = sys.modules.get(self.module) or importlib.import_module(self.module)
            return functools.reduce(getattr, attributes, found)
        except (AttributeError, ModuleNotFoundError) as error:
            raise _lacks(f"{self.module}.{self.path}") from error


def _lacks(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"PyTorch {torch.__version__} lacks {name}, which fakehccl needs; "
        f"install torch=={TESTED_VERSION}"
    )


def _names(module: str, paths: str) -> list[Name]:
    return [Name(module, path) for path in paths.split()]


_C10D = "torch.distributed.distributed_c10d"
_DTENSOR = "torch.distributed.tensor"

# What the process group needs.

_current_autograd_node = Name("torch", "_C._current_autograd_node")
_disable_dynamo = Name("torch", "_disable_dynamo")
_awaited_type = Name("torch.distributed._functional_collectives", "AsyncCollectiveTensor")
_plain_dispatch = Name("torch", "Tensor.__torch_dispatch__")
groups = Name(_C10D, "_pg_map")
call_after_backward = Name("torch.autograd", "Variable._execution_engine.queue_callback")


def is_inside_autograd_node() -> bool:
    return _current_autograd_node() is not None


def awaited(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself, or the one that a functional collective's result stands for."""
    if _awaited_type.is_imported and isinstance(tensor, _awaited_type.get()):
        tensor = tensor.wait()
    return tensor


def premultiplier(op: Any) -> float:
    """The factor of a PREMUL_SUM, which only pickling shows."""
    return float(op.__getstate__()[1])


def is_wrapper(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not _plain_dispatch.get()


def never_compiled(function: Callable[P, T]) -> Callable[P, T]:
    """Keep `torch.compile` out, without importing the compiler for programs that never use it."""
    guarded: Callable[P, T] = _disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return (guarded if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return call


class GroupHooks:
    """The private methods that torch calls on a process group, in terms of ours."""

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]

    def _allgather_base(self: Any, *args: Any) -> Any:
        return self.all_gather_single(*args)

    def _reduce_scatter_base(self: Any, *args: Any) -> Any:
        return self.reduce_scatter_single(*args)

    def _start_coalescing(self: Any, device: torch.device) -> None:
        self.begin_batch()

    def _end_coalescing(self: Any, device: torch.device) -> Any:
        return self.end_batch()


# What standing in for another backend needs.

create_group = Name(_C10D, "_new_process_group_helper")
rendezvous = Name(_C10D, "rendezvous")
nccl_timeout = Name(_C10D, "default_pg_nccl_timeout")

# What emulated ranks must not share.

isolate_group_registry = Name("torch._C._distributed_c10d", "_set_thread_isolation_mode")
set_rank_in_logs = Name("torch._C._distributed_c10d", "_set_global_rank")
prepare_profiler = Name("torch.autograd.profiler", "profile._prepare_trace")
open_op_library = Name("torch._library.custom_ops", "get_library_allowing_overwrite")
new_world = Name(_C10D, "_World")

GROUP_STATE: dict[Name, Callable[[], object]] = {
    Name(_C10D, "_world"): new_world,
    Name(_C10D, "_group_count"): int,
    **dict.fromkeys(_names(_C10D, "_backend _default_pg_init_method"), lambda: None),
    **dict.fromkeys(_names(_C10D, "_pg_map _pg_names _pg_group_ranks _pg_backend_config"), dict),
    **dict.fromkeys(_names(_C10D, "_tags_to_pg _pg_to_tag"), dict),
}
"""Each with what makes its value in a new process."""

MODE_FLAGS: dict[Name, object] = {
    Name(f"{_DTENSOR}._random", "_rng_tracker"): None,
    Name("torch.autograd.forward_ad", "_current_level"): -1,
    Name("torch.nn.modules.module", "_global_is_full_backward_hook"): None,
    Name("torch.utils._device", "CURRENT_DEVICE"): None,
    Name("torch.utils.checkpoint", "_checkpoint_debug_enabled"): None,
    Name("torch.utils.checkpoint", "_enable_checkpoint_early_stop"): None,
    Name("torch.utils._python_dispatch", "_is_in_torch_dispatch_mode"): False,
    Name("torch.utils._python_dispatch", "_is_in_non_infra_torch_dispatch_mode"): False,
    Name("torch.utils._python_dispatch", "_is_in_any_mode_without_ignore_compile_internals"): False,
}
"""Globals that a `with` block sets, each with its value when its module is first imported."""

MODULE_HOOKS = _names(
    "torch.nn.modules.module",
    "_global_forward_pre_hooks _global_forward_hooks _global_forward_hooks_always_called "
    "_global_forward_hooks_with_kwargs _global_backward_pre_hooks _global_backward_hooks",
)

op_handlers = Name(f"{_DTENSOR}._api", "DTensor._op_dispatcher._custom_op_handlers")
loss_handlers = Name(f"{_DTENSOR}.parallel.loss", "customized_loss_ops")

mesh_init, mesh_getstate, mesh_setstate = _names(
    "torch.distributed.device_mesh",
    "DeviceMesh.__init__ DeviceMesh.__getstate__ DeviceMesh.__setstate__",
)


def mark_mesh(attributes: dict[str, Any], owner: int | None) -> None:
    """Meshes with different owners are unequal."""
    if "_thread_id" not in attributes:
        raise _lacks("DeviceMesh._thread_id")
    attributes.update(_thread_id=owner, _hash=None)


CLEAR_DTENSOR_CACHES = [
    Name(f"{_DTENSOR}._redistribute", "_gen_transform_infos.cache_clear"),
    Name(f"{_DTENSOR}._redistribute", "clear_redistribute_planner_cache"),
    Name(f"{_DTENSOR}._collective_utils", "MeshTopoInfo.build_from_mesh.cache_clear"),
    Name(
        f"{_DTENSOR}._api",
        "DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache_clear",
    ),
    Name("torch", "_C._clear_DTensor_sharding_propagator_cache"),
]

compile_region = Name("torch", "_C._dynamo.eval_frame.get_eval_frame_isolate_recompiles_id")
set_compile_region = Name("torch", "_C._dynamo.eval_frame.set_eval_frame_isolate_recompiles_id")
compilers_set_region = Name("torch._dynamo.eval_frame", "set_eval_frame_isolate_recompiles_id")
"""The same function, as the compiler copies it when it is imported."""
