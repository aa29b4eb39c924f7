"""Operators that name a device: `to`, `cuda` and `npu`, and those that make a tensor."""

from __future__ import annotations

from typing import Any

import torch

from collectives.adapters.torch import private
from fakehccl.adapters.torch.devices.callers import Function, is_outsider
from fakehccl.adapters.torch.devices.places import HOST, Place, mark, mark_if_new, place_of
from fakehccl.adapters.torch.devices.pretence import (
    CPU_FOR_DEFAULT_DEVICE,
    CPU_FOR_DEVICE,
    parse,
    pretence,
)

__tracebackhide__ = True

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# These mean the CPU when they say so. Elsewhere torch may be repeating a tensor's true device.
_PASSES_ON_THE_PROGRAMS_DEVICE = "torch.nn.modules."
_OFFLOADS = "torch.distributed._state_dict_utils"
_MOVES_DDP_INPUTS = "torch.distributed.utils"


def speaks_for_the_program(caller: str) -> bool:
    return is_outsider(caller) or caller == "torch.nn.modules.module"


def is_cpu(device: object) -> bool:
    if isinstance(device, torch.device):
        return device.type == "cpu"
    return isinstance(device, str) and device.partition(":")[0] == "cpu"


def target_of(device: object, caller: str) -> Place:
    """For the CPU or a device of ours."""
    if device is CPU_FOR_DEFAULT_DEVICE:
        return pretence.index
    if device is CPU_FOR_DEVICE or pretence.is_guess(device):
        return None
    if (index := pretence.index_of(device)) is not None:
        return index
    return HOST if speaks_for_the_program(caller) else None


def default_place(caller: str) -> Place:
    """Of a tensor that is made from nothing, with no device named."""
    if (default := private.default_device()) is not None:
        return (
            pretence.index
            if default is CPU_FOR_DEFAULT_DEVICE
            else HOST
            if is_cpu(default)
            else None
        )
    return (
        HOST if is_outsider(caller) or caller.startswith(_PASSES_ON_THE_PROGRAMS_DEVICE) else None
    )


def create(func: Function, args: Args, kwargs: Kwargs, caller: str) -> Any:
    """Any operator that was given `device=`."""
    device = kwargs["device"]
    if not is_cpu(device) and parse(device) is None:
        return func(*args, **kwargs)
    target = target_of(device, caller)
    if target != HOST:
        pretence.apply_seed()
    result = func(*args, **{**kwargs, "device": "cpu"})
    if isinstance(result, torch.Tensor) and target is not None:
        if place_of(result) not in (None, target) and result is not kwargs.get("out"):
            result = result.clone()  # as_tensor has shared its argument's memory
        mark(result, target)
    return result


def to(func: Function, args: Args, kwargs: Kwargs, caller: str) -> Any:
    tensor, *rest = args
    other = rest[0] if rest else kwargs.get("other", kwargs.get("tensor"))
    if isinstance(other, torch.Tensor) and other.is_cpu:
        return _move(tensor, func(*args, **kwargs), place_of(other))
    device = kwargs.get("device", other)
    if not is_cpu(device) and parse(device) is None:
        result = func(*args, **kwargs)
        if result is not tensor and (place := place_of(tensor)) is not None and result.is_cpu:
            mark_if_new(result, place)
        return result
    target = target_of(device, caller)
    if "device" in kwargs:
        result = func(*args, **{**kwargs, "device": "cpu"})
    else:
        result = func(tensor, "cpu", *rest[1:], **kwargs)
    if target is None and is_cpu(device) and not is_outsider(caller):
        if caller == _OFFLOADS and result is tensor and place_of(tensor) not in (None, HOST):
            return tensor.clone()
        if caller != _MOVES_DDP_INPUTS and place_of(result) == HOST:
            mark(result, None)  # a copy might break an alias that torch counts on
            return result
    return _move(tensor, result, target)


def to_kind(kind: str) -> Function:
    """`Tensor.cuda` or `Tensor.npu`."""

    def method(
        tensor: torch.Tensor, device: object = None, non_blocking: bool = False, **kwargs: Any
    ) -> torch.Tensor:
        named = kind if device is None else f"{kind}:{device}" if type(device) is int else device
        pretence.use(kind)
        return tensor.to(named, **kwargs)  # type: ignore[call-overload, no-any-return]

    return method


def cuda(func: Function, args: Args, kwargs: Kwargs, caller: str) -> Any:
    pretence.use("cuda")
    device = args[1] if len(args) > 1 else kwargs.get("device")
    layout = {"memory_format": kwargs.get("memory_format", torch.preserve_format)}
    named = "cuda" if device is None else device
    return to(torch.Tensor.to, (args[0], named), layout, caller)


def cpu(func: Function, args: Args, kwargs: Kwargs, caller: str) -> Any:
    result = func(*args, **kwargs)
    if not is_outsider(caller) and place_of(args[0]) is None:
        return result
    return _move(args[0], result, HOST)


def _move(source: torch.Tensor, result: torch.Tensor, target: Place) -> torch.Tensor:
    """`result` is what the CPU has made of `source`: the same tensor, unless it had to convert."""
    if not result.is_cpu:
        return result
    place = place_of(source)
    if target is None:  # probably a device
        target = None if place == HOST else place
    if result is source:
        if place == target or (place is None and target != HOST):
            return source
        result = source.clone()
    mark(result, target)
    return result


def parse_to(func: Function, args: Args, kwargs: Kwargs, caller: str) -> Any:
    """`Module.to` reads its arguments with this."""
    device = kwargs.get("device", args[0] if args else None)
    if isinstance(device, torch.Tensor) and device.is_cpu:
        place = place_of(device)
        found = pretence.guess() if place is None else "cpu" if place == HOST else place
        return parse_to(func, (found, device.dtype, *args[1:]), kwargs, caller)
    if type(device) is int:
        named = pretence.device(pretence.index_of(device))
        args, kwargs = (
            (args, kwargs | {"device": named}) if not args else ((named, *args[1:]), kwargs)
        )
    parsed = func(*args, **kwargs)
    return (device, *parsed[1:]) if isinstance(device, torch.device) else parsed


def pin_memory(func: Function, args: Args, kwargs: Kwargs, caller: str) -> Any:
    tensor = args[0]
    if (place := place_of(tensor)) not in (None, HOST) and is_outsider(caller):
        raise RuntimeError(
            f"cannot pin a tensor on {pretence.device(place)}: only CPU tensors can be pinned"
        )
    return tensor if is_pinned(func, args, kwargs, caller) else pinned(tensor.clone(), caller)


def pinned(tensor: torch.Tensor, caller: str) -> torch.Tensor:
    mark(tensor, HOST if is_outsider(caller) else None)
    vars(tensor.untyped_storage())["_fakehccl_pinned"] = True
    return tensor


def is_pinned(func: Function, args: Args, kwargs: Kwargs, caller: str) -> bool:
    return args[0].layout == torch.strided and hasattr(
        args[0].untyped_storage(), "_fakehccl_pinned"
    )
