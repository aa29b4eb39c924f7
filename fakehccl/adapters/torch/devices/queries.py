"""The functions of `torch.cuda`, `torch.npu` and `torch.accelerator`.

Nothing is allocated on a device, so its counters stay at 0, and its size is the host's.
"""

from __future__ import annotations

import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import FrameType, SimpleNamespace
from typing import Any, NoReturn

import torch

from collectives.adapters.torch.private import Name
from collectives.adapters.torch.registration import synchronize_device
from collectives.errors import UnsupportedError
from fakehccl.adapters.imports import is_users_frame
from fakehccl.adapters.torch.devices import streams
from fakehccl.adapters.torch.devices.callers import (
    Chooser,
    Function,
    is_outsider,
    module_of,
    standing_in,
)
from fakehccl.adapters.torch.devices.pretence import parse, pretence

__tracebackhide__ = True

_CAPABILITY = 8, 0  # the first with bfloat16
# They check `device_id` against the machine, and then only pass it to our group.
_TOLD_OF_THE_ACCELERATOR = ("init_process_group", "split_group")


def _constant(value: object) -> Function:
    return lambda *args, **kwargs: value


def _properties(device: object = None) -> SimpleNamespace:
    return SimpleNamespace(
        name=f"fakehccl {pretence.device(pretence.index_of(device)).type} on the CPU",
        major=_CAPABILITY[0],
        minor=_CAPABILITY[1],
        total_memory=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        multi_processor_count=os.cpu_count(),
    )


def _memory_stats(device: object = None) -> dict[str, int]:
    kinds = ("allocated", "reserved", "active", "requested", "inactive_split")
    keys = [f"{kind}_bytes.all.{when}" for kind in kinds for when in ("current", "peak")]
    return defaultdict(int, dict.fromkeys([*keys, "num_alloc_retries", "num_ooms"], 0))


def _free_and_total(device: object = None) -> tuple[int, int]:
    return (total := _properties(device).total_memory), total


@contextmanager
def _using_device(device: object) -> Iterator[None]:
    before = pretence.index
    if device != -1 and (index := pretence.index_of(device)) is not None:
        pretence.index = index
    try:
        yield
    finally:
        pretence.index = before


def _get_rng_state(device: object = None) -> torch.Tensor:
    pretence.apply_seed()
    return torch.get_rng_state()


def _set_rng_state(new_state: torch.Tensor, device: object = None) -> None:
    pretence.pending_seed = None
    torch.set_rng_state(new_state)


def _each(names: str, function: Function) -> dict[str, Function]:
    return dict.fromkeys(names.split(), function)


def _name(device: Any = None) -> Any:
    return _properties(device).name


USES: dict[str, Function] = {
    **_each(
        "set_device set_device_index set_device_idx", lambda device: pretence.set_device(device)
    ),
    **_each("current_device current_device_index current_device_idx", lambda: pretence.index),
    "synchronize": synchronize_device,
    **_each("init set_per_process_memory_fraction", _constant(None)),
    **_each("reset_peak_memory_stats reset_accumulated_memory_stats", _constant(None)),
    **_each("reset_max_memory_allocated reset_max_memory_cached", _constant(None)),
    **_each("mem_get_info get_memory_info", _free_and_total),
    "get_device_properties": _properties,
    "get_device_name": _name,
    "get_device_capability": _constant(_CAPABILITY),
    "current_stream": streams.current_stream,
    "default_stream": streams.default_stream,
    "set_stream": streams.set_stream,
    "stream": streams.using_stream,
    "get_rng_state": _get_rng_state,
    "set_rng_state": _set_rng_state,
}
"""What fails on a machine with no device. A call from the user's code starts pretending."""

ASKS: dict[str, Function] = {
    **_each("is_available is_initialized is_bf16_supported is_tf32_supported", _constant(True)),
    **_each("empty_cache ipc_collect empty_host_cache seed seed_all", _constant(None)),
    **_each("memory_allocated max_memory_allocated memory_reserved", _constant(0)),
    **_each("max_memory_reserved memory_cached max_memory_cached", _constant(0)),
    **_each("manual_seed manual_seed_all", lambda seed: pretence.seed_later(int(seed))),
    "device_count": lambda: pretence.count(),
    "memory_stats": _memory_stats,
    "memory_summary": _constant("This device is served on the CPU, and has no memory of its own."),
    "is_current_stream_capturing": _constant(False),
    "initial_seed": lambda: pretence.pending_seed or torch.initial_seed(),
    "get_rng_state_all": lambda: [_get_rng_state() for _ in range(pretence.count())],
    "set_rng_state_all": lambda new_states: _set_rng_state([*new_states][pretence.index]),
}
"""What also works on a machine with no device, and so starts nothing."""

CONTEXTS: dict[str, Any] = {
    "Stream": streams.Stream,
    "Event": streams.Event,
    "device": _using_device,
    "device_of": lambda tensor: nullcontext(),
}

_ELSEWHERE: dict[Name, Function] = {
    Name("torch.accelerator", "current_accelerator"): lambda *args, **kwargs: torch.device(
        pretence.kind or "cpu"
    ),
    Name("torch._utils", "_get_available_device_type"): lambda: pretence.kind,
    Name("torch", "get_device_module"): lambda device=None: getattr(
        torch, torch.device(device or pretence.kind or "cpu").type
    ),
}
_ONLY_FOR_CUDA: dict[Name, Function] = {
    Name("torch.distributed", "is_nccl_available"): _constant(True),
    Name("torch.backends.cuda", "is_built"): _constant(True),
    **{Name("torch.cuda.nvtx", name): _constant(0) for name in ("range_push", "range_pop", "mark")},
    Name("torch.cuda.nvtx", "range"): lambda *args, **kwargs: nullcontext(),
    **{Name("torch.cuda.random", n): (USES | ASKS)[n] for n in USES | ASKS if "rng_state" in n},
}


def chooser(kind: str | None, name: str, served: Function) -> Chooser:
    """`kind` is that of the function's module; None stands for any."""

    def choose(frame: FrameType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Function | None:
        if not is_outsider(module_of(frame)):
            if name == "manual_seed_all":  # torch.manual_seed seeds the devices too
                pretence.pending_seed = None
            is_told = kind is None and frame.f_code.co_name in _TOLD_OF_THE_ACCELERATOR
            is_handed_a_device = name in USES and module_of(frame) == "torch.random"  # fork_rng
            if not is_told and not is_handed_a_device:
                return None
            if is_told and pretence.kind is None and pretence.begin is not None:
                _use_device_id(frame)
        elif pretence.kind is None and is_users_frame(frame):
            if name in USES:
                named = parse(args[0]) if args else None
                pretence.use(kind or (named and named[0]))
            elif name in ("is_available", "device_count", "current_accelerator"):
                pretence.say(
                    "the script asked for a device and found none; "
                    f"--device {kind or 'cuda'} gives it one"
                )
        return served if (pretence.has(kind) if kind else pretence.kind) else None

    return choose


def _use_device_id(frame: FrameType) -> None:
    """`init_process_group` refuses a `device_id` before any code of ours is handed it."""
    if (named := parse(frame.f_locals.get("device_id"))) is not None:
        pretence.use(named[0])


@contextmanager
def answering_queries() -> Iterator[None]:
    """Until pretending starts, each gives torch's own answer."""
    everything = [(None, name, served) for name, served in _ELSEWHERE.items()]
    everything += [("cuda", name, served) for name, served in _ONLY_FOR_CUDA.items()]  # type: ignore[misc]
    for kind, module in (("cuda", "torch.cuda"), (None, "torch.accelerator")):
        everything += [(kind, Name(module, n), served) for n, served in (USES | ASKS).items()]  # type: ignore[misc]
    with ExitStack() as stack:
        for kind, name, served in everything:
            stack.enter_context(standing_in(name, chooser(kind, name.path, served)))
        for path in CONTEXTS:
            stack.enter_context(_serving_class(Name("torch.cuda", path), "cuda", CONTEXTS[path]))
        index = Name("torch.accelerator", "device_index")
        stack.enter_context(_serving_class(index, None, _using_device))
        yield


@contextmanager
def _serving_class(name: Name, kind: str | None, served: Any) -> Iterator[None]:
    """Replace a class by a subclass, which gives what `served` does to those told of devices."""
    if not name.exists:
        yield
        return
    real = name.get()
    choose = chooser(kind, "init" if isinstance(served, type) else "", served)

    class Meta(type(real)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not stand_in:
                return super().__call__(*args, **kwargs)
            return (choose(sys._getframe(1), args, kwargs) or real)(*args, **kwargs)

        def __instancecheck__(cls, found: object) -> bool:
            return isinstance(found, (real, served) if isinstance(served, type) else real)

    stand_in = Meta(real.__name__, (real,), {"__module__": real.__module__})
    with name.replaced(stand_in):
        yield


class _NoDriver(UnsupportedError, AssertionError):
    """Code that probes for CUDA expects the AssertionError of a CPU build."""


def refuse_driver() -> NoReturn:
    """Stands in for the function with which torch starts CUDA."""
    caller = sys._getframe(1)
    raise _NoDriver(
        f"{module_of(caller)}.{caller.f_code.co_name} needs a real CUDA device, and this machine "
        f"only pretends to have {pretence.kind} devices"
    )


def refusal(name: str) -> Function:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise UnsupportedError(
            f"{name} exists only on the real device, and is not served on the CPU; "
            "use torch's own operators in this run"
        )

    return refuse
