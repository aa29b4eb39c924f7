"""Refuses what would crash MindSpore's CPU build, or give wrong values in silence."""

import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

from mindspore import ops
from mindspore.communication import management
from mindspore.graph import api, jit_trace
from mindspore.graph._utils.pijit_context import PIJitCaptureContext
from mindspore.mint.distributed import distributed
from mindspore.ops import functional_overload
from mindspore.ops.function import comm_func

from collectives.errors import UnsupportedError

__tracebackhide__ = True

Patch = tuple[Any, str, Any]
"""An object, the name of its attribute, and the new value."""

_QUESTION = "a question about ranks or sizes"

_COMPILER_CODE = {api._JitExecutor.compile.__code__, api._CellGraphExecutor.compile.__code__}


def refuse_while_compiling() -> None:
    """One rank's answer would be compiled into a graph that all ranks share."""
    if any(frame.f_code in _COMPILER_CODE for frame, _ in traceback.walk_stack(None)):
        _refuse_in_graph(_QUESTION)


def refuse_clone(primitive: Any) -> NoReturn:
    """The compiler never calls a primitive, but it clones any that has `__setattr_flag__`."""
    _refuse_in_graph(primitive.name)


def _refuse_in_graph(what: str) -> NoReturn:
    raise UnsupportedError(
        f"fakehccl cannot serve {what} under ms.jit or GRAPH_MODE: "
        "call it in PyNative mode, outside the compiled function"
    )


def refuse_unserved(primitive: Any, *args: object, **kwargs: object) -> NoReturn:
    _refuse_unserved(primitive.name)


def _refuse_unserved(name: str, /, *args: object, **kwargs: object) -> NoReturn:
    raise UnsupportedError(
        f"fakehccl does not serve MindSpore's {name}. It serves all-reduce, all-gather, "
        "reduce-scatter, broadcast and barrier; for other calls, pass tensor.asnumpy() to "
        "fakehccl.manage.get_communicator(group)"
    )


def _outside_graphs(function: Callable[..., Any]) -> Any:
    """Make `function` a primitive, so that the compiler meets our refusal and not its source."""
    members = {"__call__": staticmethod(function), "__setattr_flag__": True, "_clone": refuse_clone}
    return type("Question", (ops.Primitive,), members)(_QUESTION)


def _refuse_capture(*args: object, **kwargs: object) -> NoReturn:
    # An error in the middle of a trace aborts the process at exit, so refuse before it starts.
    raise UnsupportedError(
        'fakehccl cannot serve ms.jit with capture_mode "trace" or "bytecode": leave that '
        "argument out, and keep collectives outside ms.jit"
    )


def _refuse_store(*args: object, **kwargs: object) -> NoReturn:
    raise UnsupportedError(
        "fakehccl does not serve MindSpore's TCPStore: call init_process_group() with no "
        "init_method and no store"
    )


def patches() -> Iterator[Patch]:
    yield jit_trace, "_jit_trace_begin", _refuse_capture
    yield PIJitCaptureContext, "__enter__", _refuse_capture
    for module in (comm_func, distributed):
        yield module, "TCPStoreClient", _refuse_store
    for module in (management, distributed):
        for name in ("_get_rank_helper", "_get_size_helper"):
            yield module, name, _outside_graphs(getattr(module, name))
    for name in ("_get_local_rank_helper", "_get_local_size_helper"):
        yield management, name, _outside_graphs(getattr(management, name))
    # These two go straight to C++, past their primitives.
    for name in ("all_gather_matmul", "matmul_reduce_scatter"):
        yield functional_overload, f"_{name}_instance", partial(_refuse_unserved, name)
