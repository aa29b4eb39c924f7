"""Keeps collectives out of MindSpore's autograd, which would give them a gradient of zero."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from mindspore import nn
from mindspore.graph import api
from mindspore.ops.composite import base
from mindspore.ops.function.grad import grad_func

from collectives.errors import UnsupportedError
from fakehccl.adapters.mindspore.refusals import Patch

__tracebackhide__ = True

# MindSpore has one recorder for the process, so its own flag cannot tell ranks apart.
_is_recording: ContextVar[bool] = ContextVar("is_recording", default=False)
_is_recorder_taken = False


def refuse_in_gradient(name: str) -> None:
    if _is_recording.get():
        raise UnsupportedError(
            f"{name} was called while MindSpore takes a gradient (ms.grad, value_and_grad or a "
            "Cell with set_grad). fakehccl cannot differentiate a collective: take each rank's "
            "gradients first, then reduce them"
        )


@contextmanager
def _recording() -> Iterator[None]:
    global _is_recorder_taken
    if _is_recording.get():
        yield
        return
    if _is_recorder_taken:
        raise UnsupportedError(
            "another rank waits for its peers in the middle of a gradient, and MindSpore can take "
            "only one at a time: move every communicator call out of the differentiated function"
        )
    outer, _is_recorder_taken = _is_recording.set(True), True
    try:
        yield
    except BaseException:
        # Left to itself it goes on recording, and later in-place updates fail on every rank.
        api._pynative_executor.clear_res()
        api._pynative_executor.set_grad_flag(False)
        raise
    finally:
        _is_recording.reset(outer)
        _is_recorder_taken = False


def patches() -> Iterator[Patch]:
    run_forward, call_cell = base._pynative_func_grad_forward, nn.Cell._complex_call

    def forward(fn: Any, /, *args: object, **kwargs: object) -> Any:
        required_grad = isinstance(fn, nn.Cell) and fn.requires_grad
        try:
            with _recording():
                return run_forward(fn, *args, **kwargs)
        finally:
            if isinstance(fn, nn.Cell):
                fn.requires_grad = required_grad

    def call(cell: Any, /, *args: object, **kwargs: object) -> Any:
        if not cell.requires_grad:
            return call_cell(cell, *args, **kwargs)
        with _recording():
            return call_cell(cell, *args, **kwargs)

    for module in (base, grad_func):
        yield module, "_pynative_func_grad_forward", forward
    yield nn.Cell, "_complex_call", call
    yield api._PyNativeExecutor, "grad", _recording()(api._PyNativeExecutor.grad)
