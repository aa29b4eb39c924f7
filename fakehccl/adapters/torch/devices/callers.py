"""Replacements for torch's functions whose result depends on the module that calls them."""

from __future__ import annotations

import functools
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType, MethodDescriptorType, MethodType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from collectives.adapters.torch import private
from collectives.adapters.torch.private import Name
from fakehccl.adapters.imports import when_imported

__tracebackhide__ = True

Function = Callable[..., Any]
Chooser = Callable[[FrameType, tuple[Any, ...], dict[str, Any]], Function | None]

_INSIDERS = ("torch.", "fakehccl.", "collectives.", "functorch.")
# Torch's test harness is a program like any other, and SyncBatchNorm insists on a device.
_OUTSIDERS = ("torch.testing._internal.", "torch.nn.modules.batchnorm.")


def module_of(frame: FrameType) -> str:
    """The calling module, skipping our stand-ins and modes. Generated code counts as torch."""
    while frame.f_back and (
        frame.f_code is _STAND_IN_CODE or frame.f_code.co_name == "__torch_function__"
    ):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__") or "torch")


@functools.cache
def is_outsider(module: str) -> bool:
    """Whether this module sees the pretended devices. Torch's own modules see the CPU."""
    return f"{module}.".startswith(_OUTSIDERS) or not f"{module}.".startswith(_INSIDERS)


class StandIn:
    """Calls what `choose` gives for the caller and the arguments, or else the real function.

    It equals the real one, because torch keeps tables of its functions, and fills them lazily.
    """

    def __init__(self, name: Name, choose: Chooser) -> None:
        self._name, self._choose = name, choose
        self._real = name.get()
        functools.update_wrapper(self, self._real)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self._real(*args, **kwargs)
        return (self._choose(sys._getframe(1), args, kwargs) or self._real)(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._real

    def __hash__(self) -> int:
        return hash(self._real)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"{self._name.module}:{self._name.path}",)


_STAND_IN_CODE = StandIn.__call__.__code__
private.never_compile_alone(StandIn.__call__)


@contextmanager
def standing_in(name: Name, choose: Chooser) -> Iterator[None]:
    """Replace a function by a `StandIn` within the block, if this release of torch has it."""
    if not name.exists:
        yield
        return
    stand_in = StandIn(name, choose)
    private.share_script_builtin(name.get(), stand_in)
    with name.replaced(stand_in):
        yield


@contextmanager
def keeping_methods_compilable() -> Iterator[None]:
    """Keep the tensor methods that we replace in the list of those that `torch.compile` traces.

    The compiler makes that list from `torch.Tensor`, and again after each `init_process_group`.
    """
    name = private.tensor_methods

    def extend_list(module: str) -> None:
        if not name.exists:
            return
        listed = name.get()

        @functools.cache
        def with_replaced() -> frozenset[Any]:
            listed.cache_clear()
            real = (each._real for each in vars(torch.Tensor).values() if type(each) is StandIn)
            return frozenset([*listed(), *(r for r in real if type(r) is MethodDescriptorType)])

        stack.enter_context(name.replaced(with_replaced))

    with ExitStack() as stack:
        when_imported(stack, [name.module], extend_list)
        yield
