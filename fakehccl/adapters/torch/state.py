"""What PyTorch keeps once in a process, and each emulated rank needs for itself.

Grad mode, autocast and the stacks of modes are absent: they belong to a thread, as does a rank.
"""

import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from collectives import UnsupportedError
from collectives.adapters.torch import private
from fakehccl.runtime.engines.swap import ProcessState
from fakehccl.runtime.switching import GreenletEngine
from fakehccl.runtime.world import World

__tracebackhide__ = True

_identities = itertools.count(1)
_running = {"identity": next(_identities)}


def identity() -> int:
    """A number that no other rank has had, in this run or an earlier one."""
    return _running["identity"]


class Slot(NamedTuple):
    """One piece of state."""

    get: Callable[[], Any]
    set: Callable[[Any], object]
    start: Callable[[Any], Any] = lambda callers: callers
    """A rank's first value, given the caller's."""


def _fresh(name: private.Name, make: Callable[[], object]) -> Slot:
    return Slot(name.get, name.set, lambda _: make())


def _flag(name: private.Name, at_import: object) -> Slot:
    """A global of a module that may be imported later, or never."""
    return _setting(lambda: name.get() if name.is_imported else at_import, name.set)


def _setting(get: Callable[[], Any], set_: Callable[[Any], object]) -> Slot:
    """Some setters warn or import, so call them only for a change."""
    return Slot(get, lambda value: value == get() or set_(value))


def _loss_handlers() -> dict[object, object]:
    """What `loss_parallel` has put among DTensor's handlers, the rest of which stay shared."""
    if not private.loss_handlers.is_imported:
        return {}
    active = private.op_handlers.get()
    return {op: active[op] for op in private.loss_handlers.get() if op in active}


def _set_loss_handlers(handlers: dict[object, object]) -> None:
    active = private.op_handlers.get()
    for op in _loss_handlers():
        del active[op]
    active.update(handlers)


_attention = torch.backends.cuda  # the CPU's kernels obey these switches too
_GENERATOR = Slot(torch.default_generator.get_state, torch.default_generator.set_state)

SLOTS = [
    Slot(identity, partial(_running.__setitem__, "identity"), lambda _: next(_identities)),
    _GENERATOR,
    Slot(partial(getattr, sys, "excepthook"), partial(setattr, sys, "excepthook")),
    *(_fresh(name, make) for name, make in private.GROUP_STATE.items()),
    *(_flag(name, value) for name, value in private.MODE_FLAGS.items()),
    *(Slot(name.get, name.set, lambda hooks: hooks.copy()) for name in private.MODULE_HOOKS),
    Slot(private.compile_region.get(), private.set_compile_region.get()),
    Slot(lambda: dist.get_rank() if dist.is_initialized() else -1, private.set_rank_in_logs),
    _setting(_loss_handlers, _set_loss_handlers),
    _setting(torch.get_default_dtype, torch.set_default_dtype),
    _setting(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    _setting(_attention.flash_sdp_enabled, _attention.enable_flash_sdp),
    _setting(_attention.math_sdp_enabled, _attention.enable_math_sdp),
    _setting(
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda both: torch.set_anomaly_enabled(*both),
    ),
]


class TorchState(ProcessState):
    """Each rank starts with no groups, and with the settings that hold when this is made."""

    def __init__(self, seed_of: Callable[[int], int | None] = lambda rank: None) -> None:
        """A rank with no seed takes the generator's present state too."""
        self._seed_of = seed_of
        self.origin = self.capture(None)

    def capture(self, installed: object) -> list[Any]:
        return [slot.get() for slot in SLOTS]

    def install(self, saved: list[Any]) -> None:
        for slot, value in zip(SLOTS, saved, strict=True):
            slot.set(value)

    def initial(self, rank: int, callers: object) -> list[Any]:
        values = [slot.start(value) for slot, value in zip(SLOTS, self.origin, strict=True)]
        if (seed := self._seed_of(rank)) is not None:
            values[SLOTS.index(_GENERATOR)] = torch.Generator().manual_seed(seed).get_state()
        return values


def isolate(world: World, state: TorchState) -> None:
    """From now until the run ends, each rank of `world` has its own torch state."""
    if isinstance(world.scheduler.engine, GreenletEngine):
        raise UnsupportedError(
            "PyTorch keeps grad mode and autograd's state by thread, which ranks on greenlets "
            "share; use engine='thread'"
        )
    if not world.scheduler.isolates(TorchState):
        world.scheduler.isolate(state)


@contextmanager
def temporary_state() -> Iterator[None]:
    """Start as a new rank would, and put everything back afterwards."""
    state, threads, device = TorchState(), torch.get_num_threads(), torch.get_default_device()
    state.install(state.initial(0, None))
    try:
        # Under MPI, what belongs to the thread outlives the block too.
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            yield
    finally:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        if torch.get_default_device() != device:
            torch.set_default_device(None if device.type == "cpu" else device)
        state.install(state.origin)
