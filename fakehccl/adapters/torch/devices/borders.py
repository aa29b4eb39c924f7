"""Torch's classes that take a device. Each gets the CPU in its place.

Methods are replaced, not the names of classes, so it does not matter who has imported what.
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling

from collectives.adapters.torch import machine, private
from collectives.adapters.torch.group import ProcessGroup
from collectives.adapters.torch.private import Name
from fakehccl.adapters.imports import when_imported
from fakehccl.adapters.torch.devices import moves, queries
from fakehccl.adapters.torch.devices.callers import Function, is_outsider, module_of, standing_in
from fakehccl.adapters.torch.devices.places import HOST, mark_storage, name_of, place_of
from fakehccl.adapters.torch.devices.pretence import (
    CPU_FOR_DEFAULT_DEVICE,
    CPU_FOR_DEVICE,
    parse,
    pretence,
)

__tracebackhide__ = True

Arguments = dict[str, Any]
Edit = Callable[[Arguments], Callable[[], object] | None]
"""Changes a call's arguments in place, and may give something to do after the call."""

_DDP = "torch.nn.parallel.distributed"
_FSDP = "torch.distributed.fsdp"
_MESH = "torch.distributed.device_mesh"
_LEGACY_TENSORS = "Byte Char Short Int Long Half BFloat16 Float Double Bool"


def _editing(name: Name, edit: Edit) -> AbstractContextManager[None]:
    real = name.get()
    signature = inspect.signature(real)

    @functools.wraps(real)
    def edited(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        afterwards = edit(bound.arguments)
        result = real(*bound.args, **bound.kwargs)
        if afterwards is not None:
            afterwards()
        return result

    return name.replaced(edited)


def _to_cpu(name: str) -> Edit:
    def edit(arguments: Arguments) -> None:
        if pretence.index_of(arguments.get(name)) is not None:
            arguments[name] = CPU_FOR_DEVICE

    return edit


def _mesh(arguments: Arguments) -> None:
    kind = arguments["device_type"]
    if parse(kind) is not None:
        pretence.use(kind)
        arguments["device_type"] = "cpu"
        arguments["self"]._is_on_devices = True
        if not pretence.has_set_device:  # torch chooses one here too
            own = os.environ.get("LOCAL_RANK", dist.get_rank() if dist.is_initialized() else 0)
            pretence.set_device(int(own) % pretence.count())


def _mesh_device_type(mesh: Any) -> Any:
    is_told = not is_dynamo_compiling() and is_outsider(module_of(sys._getframe(1)))
    if is_told and "_is_on_devices" in vars(private.root_of_mesh(mesh)):
        return pretence.kind
    return private.device_type_of_mesh(mesh)


@contextmanager
def starting_at_first_use() -> Iterator[None]:
    """Patch the classes through which a program may first use a device."""
    with (
        _editing(Name(_MESH, "DeviceMesh.__init__"), _mesh),
        _editing(Name("torch.utils._device", "DeviceContext.__init__"), _default_device),
        private.restore_location.replaced(_restoring(private.restore_location.get())),
    ):
        yield


def _default_device(arguments: Arguments) -> Callable[[], object] | None:
    if pretence.index_of(arguments["device"]) is None:
        return None
    return lambda: setattr(arguments["self"], "device", CPU_FOR_DEFAULT_DEVICE)


def _restoring(real: Function) -> Function:
    """For `torch.load`. A file of ours says "cpu" of every tensor, so that tells us nothing."""

    def restorer(map_location: Any) -> Any:
        if not callable(map_location) and not isinstance(map_location, dict):
            pretence.index_of(map_location)
        if pretence.kind is None:
            return real(map_location)

        def restore(storage: Any, location: str) -> Any:
            wanted = map_location
            if isinstance(wanted, dict):
                wanted = wanted.get(location)
            elif callable(wanted):
                mark_storage(private.untyped(storage), HOST)
                if (moved := wanted(storage, location)) is not None:
                    return moved
                wanted = None
            if wanted is None and location == "cpu":
                wanted = CPU_FOR_DEVICE
            wanted = location if wanted is None else wanted
            if not moves.is_cpu(wanted) and parse(wanted) is None:
                return real(wanted)(storage, location)
            mark_storage(private.untyped(storage), moves.target_of(wanted, "__main__"))
            return storage

        return restore

    return restorer


def _storage_to_device(storage: Any, device: object = None, non_blocking: bool = False) -> Any:
    copy = storage.clone()
    mark_storage(copy, pretence.index_of(pretence.index if device is None else device))
    return copy


def _ddp(arguments: Arguments) -> Callable[[], object]:
    ddp, devices = arguments["self"], arguments.pop("device_ids", None)
    arguments.pop("output_device", None)
    indices = [pretence.index_of(device) for device in devices or ()]
    parameters = [*arguments["module"].parameters()]
    places = {place_of(parameter) for parameter in parameters} - {None}
    if len(indices) > 1:
        raise ValueError("device_ids can only be None or contain a single element.")
    if indices and places - {*indices}:
        raise ValueError(
            f"DistributedDataParallel got device_ids={devices}, but the module has parameters "
            f"elsewhere; call module.to({str(pretence.device(indices[0]))!r}) first"
        )
    group = arguments.get("process_group") or dist.group.WORLD
    if isinstance(group, ProcessGroup) and parameters and arguments.get("device_mesh") is None:
        # Its C++ sends copies of them, which have no marks.
        backend = machine.backend_for(group.backend, parameters[0])
        machine.current.check_call(group.comm, backend, parameters[:1])

    def move_inputs() -> None:
        if indices:
            ddp.device_ids, ddp.output_device = indices, indices[0]

    return move_inputs


def _fsdp(arguments: Arguments) -> None:
    if arguments.get("device_id") is None:
        arguments["device_id"] = CPU_FOR_DEVICE
    _to_cpu("device_id")(arguments)


def _autocast(arguments: Arguments) -> None:
    if _is_served(arguments["device_type"]):
        arguments["device_type"] = "cpu"
        # float16 is a device's default, but an outer block's choice holds.
        inherited = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        arguments["dtype"] = arguments.get("dtype") or inherited or torch.float16


def _scaler(arguments: Arguments) -> None:
    if _is_served(arguments.get("device", "cuda")):
        arguments["device"] = "cpu"


def _compared_devices(arguments: Arguments) -> None:
    """For `assert_close`, which sees two CPU tensors: refuse a mix, or move both as it would."""
    pair, tensors = arguments["self"], (arguments["actual"], arguments["expected"])
    actual, expected = (place_of(tensor) if tensor.is_cpu else None for tensor in tensors)
    if actual is None or expected is None or actual == expected:
        return
    if pair.check_device:
        pair._fail(
            AssertionError,
            "The values for attribute 'device' do not match: "
            f"{name_of(actual)} != {name_of(expected)}.",
        )
    arguments["actual"], arguments["expected"] = (tensor.cpu() for tensor in tensors)


def _moving_packed(method: str) -> AbstractContextManager[None]:
    """`PackedSequence.cpu` and `.to` see data that is on the CPU already, and would not move it."""
    name = Name("torch.nn.utils.rnn", f"PackedSequence.{method}")
    real = name.get()

    def to_host(*args: Any, **kwargs: Any) -> Any:
        packed = real(*args, **kwargs)
        return type(packed)(*(None if part is None else part.cpu() for part in packed))

    def choose(frame: FrameType, args: tuple[Any, ...], kwargs: Arguments) -> Function | None:
        named = kwargs.get("device", args[1] if len(args) > 1 else None)
        device = "cpu" if method == "cpu" else named
        is_to_host = moves.is_cpu(device) and moves.target_of(device, module_of(frame)) == HOST
        return to_host if is_to_host else None

    return standing_in(name, choose)


def _is_served(device: object) -> bool:
    return (named := parse(device)) is not None and pretence.has(named[0] or "")


def _asking_of_the_cpu(name: str, served: str) -> AbstractContextManager[None]:
    """Autocast's queries, which mean CUDA if they name no device."""
    ask = getattr(torch, served)

    def choose(frame: FrameType, args: tuple[Any, ...], kwargs: Arguments) -> Function | None:
        given = [*args, *kwargs.values()]
        # Not the compiler, which would write our answer back into CUDA's own state.
        is_told = is_outsider(caller := module_of(frame)) or caller == "torch.amp.autocast_mode"
        is_ours = is_told and (_is_served(given[0]) if given else is_outsider(caller))
        return (lambda *args, **kwargs: ask("cpu")) if is_ours else None

    return standing_in(Name("torch", name), choose)


def _default_device_query(frame: FrameType, *details: object) -> Function | None:
    is_ours = private.default_device() is CPU_FOR_DEFAULT_DEVICE and is_outsider(module_of(frame))
    return pretence.device if is_ours else None


_TorchGenerator = torch.Generator


class _DeviceGenerator(_TorchGenerator):
    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return pretence.device() if is_outsider(module_of(sys._getframe(1))) else CPU_FOR_DEVICE


class _GeneratorType(type(_TorchGenerator)):  # type: ignore[misc]
    def __call__(cls, device: Any = "cpu") -> torch.Generator:
        if pretence.index_of(device) is None:
            return _TorchGenerator(device)
        return _DeviceGenerator("cpu")

    def __instancecheck__(cls, found: object) -> bool:
        return isinstance(found, _TorchGenerator)


def legacy_tensor_types(kind: str) -> dict[str, type]:
    """Such as `torch.cuda.FloatTensor`."""

    def make(name: str) -> type:
        def new(cls: type, *args: Any, device: object = None) -> Any:
            return getattr(torch, name)(*args).to(kind if device is None else device, copy=True)

        return type(name, (), {"__new__": new, "__module__": f"torch.{kind}"})

    return {f"{name}Tensor": make(f"{name}Tensor") for name in _LEGACY_TENSORS.split()}


def _nothing(*args: object, **kwargs: object) -> None:
    """For a check of torch's that a module is on a device."""


def _custom_op_kernel(arguments: Arguments) -> None:
    """A kernel in Python for the device is the one to run. It must use torch's operators."""
    kinds = arguments["device_types"]
    kinds = [kinds] if isinstance(kinds, str) else kinds or []
    has_one = "cpu" in kinds or private.has_cpu_kernel(arguments["self"])
    if any(map(_is_served, kinds)) and not has_one:
        arguments["device_types"] = [*kinds, "cpu"]


_LATE: dict[str, Callable[[], list[AbstractContextManager[None]]]] = {
    _FSDP: lambda: [
        _editing(Name(_FSDP, "FullyShardedDataParallel.__init__"), _fsdp),
        Name(f"{_FSDP}._init_utils", "_check_module_states_for_sync_module_states").replaced(
            _nothing, if_present=True
        ),
    ],
    "torch.distributed.pipelining": lambda: [
        _editing(
            Name("torch.distributed.pipelining.stage", "_PipelineStageBase.__init__"),
            _to_cpu("device"),
        )
    ],
}
"""By the module that they are in, which is slow to import."""


@contextmanager
def translating_devices() -> Iterator[None]:
    """Patch the other classes. This waits for a device's first use, to spare CPU programs."""
    generator = _GeneratorType("Generator", (_TorchGenerator,), {"__module__": "torch"})
    patches = [
        _editing(Name(_DDP, "DistributedDataParallel.__init__"), _ddp),
        Name(_DDP, "DistributedDataParallel._passing_sync_batchnorm_handle").replaced(
            _nothing, if_present=True
        ),
        Name(_MESH, "DeviceMesh.device_type").replaced(
            property(_mesh_device_type), if_present=True
        ),
        _editing(Name("torch", "autocast.__init__"), _autocast),
        _editing(Name("torch.amp", "GradScaler.__init__"), _scaler),
        _editing(Name("torch.library", "CustomOpDef.register_kernel"), _custom_op_kernel),
        _editing(
            Name("torch.testing._comparison", "TensorLikePair._equalize_attributes"),
            _compared_devices,
        ),
        *map(_moving_packed, ("cpu", "to")),
        Name("torch.nn.utils.rnn", "PackedSequence.cuda").replaced(moves.to_kind("cuda")),
        _asking_of_the_cpu("is_autocast_enabled", "is_autocast_enabled"),
        _asking_of_the_cpu("get_autocast_dtype", "get_autocast_dtype"),
        _asking_of_the_cpu("get_autocast_gpu_dtype", "get_autocast_dtype"),
        standing_in(Name("torch", "get_default_device"), _default_device_query),
        Name("torch", "Generator").replaced(generator),
        Name("torch", "UntypedStorage.cuda").replaced(_storage_to_device),
        private.start_cuda.replaced(queries.refuse_driver),
        *(
            Name("torch.cuda", name).replaced(queries.refusal(f"torch.cuda.{name}"))
            for name in ("make_graphed_callables", "graph_pool_handle")
        ),
        *(
            Name("torch.cuda", f"{name}.{method}").replaced(queries.refusal(f"torch.cuda.{name}"))
            for name, method in (("CUDAGraph", "__new__"), ("graph", "__init__"))
        ),
        *(Name("torch.cuda", n).replaced(made) for n, made in legacy_tensor_types("cuda").items()),
    ]
    with ExitStack() as stack:

        def patch(module: str) -> None:
            for late in _LATE[module]():
                stack.enter_context(late)

        for each in patches:
            stack.enter_context(each)
        when_imported(stack, _LATE, patch)
        warnings.filterwarnings("ignore", "'pin_memory' argument is set as true but no accelerator")
        yield
