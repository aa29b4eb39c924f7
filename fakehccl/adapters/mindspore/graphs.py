"""Decides what becomes of each graph, under `ms.jit` or GRAPH_MODE.

A sharded graph is compiled for Ascend and never runs. A graph of local work compiles and runs on
the CPU, as it would without us. A graph that holds a collective, or asks about ranks, cannot: the
CPU's backend would not call us. It runs eagerly, with real values; but a rank that has no peers
to get values from compiles it for Ascend, if the compiler is on.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import mindspore as ms
from mindspore import context, nn
from mindspore.graph import api, jit_trace
from mindspore.graph._utils.pijit_context import PIJitCaptureContext
from mindspore.parallel._utils import _is_in_auto_parallel_mode
from mindspore.parallel.auto_parallel import AutoParallel

from collectives.errors import UnsupportedError
from fakehccl.adapters.mindspore import groups, probe
from fakehccl.adapters.mindspore.compiler import defaults, values
from fakehccl.adapters.mindspore.compiler.compiled import CompiledGraph, for_ascend
from fakehccl.adapters.mindspore.device import is_alone
from fakehccl.adapters.mindspore.eager.gradients import keeping_dependencies
from fakehccl.adapters.mindspore.mode import Patch, mode
from fakehccl.hccl import state

__tracebackhide__ = True

_T = TypeVar("_T")


class _Router:
    def __init__(self) -> None:
        self._compiled: dict[str, CompiledGraph] = {}
        self._eager: weakref.WeakSet[Any] = weakref.WeakSet()
        """The cells and functions that are known to hold a collective."""
        self._phases: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()
        """Those for which each eager cell has been asked to compile."""
        self._has_told = False

    def _compile(self, owner: Any, executor: Any, attempt: Callable[[], _T]) -> _T | None:
        """Give what `attempt` does, or None if `owner` is to run eagerly."""
        is_sharded = _is_in_auto_parallel_mode() or isinstance(owner, AutoParallel)
        if is_sharded and not mode.compiles:
            raise UnsupportedError(
                "a sharded graph compiles only for Ascend. To get its slices, layouts and calls "
                "with no hardware, call swap_in(compiler=True), or pass --mindspore-compiler to "
                "`fakehccl run`"
            )
        if not is_sharded:
            if owner not in self._eager:
                try:
                    return probe.compile_for_cpu(attempt)
                except probe.NeedsPeers:
                    self._eager.add(owner)
                except RuntimeError:  # it may hold an operator that only Ascend has
                    if not (mode.compiles and mode.device == "Ascend" and is_alone()):
                        raise
            if not (mode.compiles and is_alone()):
                return None
        with for_ascend():
            rank = groups.compiled_rank()
            result = attempt()
        phase = result[0] if isinstance(result, tuple) else result
        assert isinstance(phase, str)
        if phase not in self._compiled:
            export = functools.partial(executor.get_func_graph_proto, phase, "mind_ir", True)
            self._compiled[phase] = CompiledGraph(export, rank)
        return result

    def _tell(self) -> bool:
        if not self._has_told:
            self._has_told = True
            mode.say(
                "MindSpore code under ms.jit or GRAPH_MODE runs eagerly, in PyNative mode, where "
                "it may use collectives or ranks"
            )
        return True

    @contextmanager
    def _eagerly(self) -> Iterator[None]:
        self._tell()
        handle = context._context()
        outer = handle.get_mode()
        handle.set_mode(ms.PYNATIVE_MODE)
        try:
            with keeping_dependencies():
                yield
        finally:
            handle.set_mode(outer)

    def _cell_patches(self) -> Iterator[Patch]:
        compile_cell, run_cell = api._CellGraphExecutor.compile, api._CellGraphExecutor._exec_pip
        compile_and_run = nn.Cell.compile_and_run

        def compile_graph(executor: Any, cell: Any, *args: object, **kwargs: Any) -> Any:
            attempt = functools.partial(compile_cell, executor, cell, *args, **kwargs)
            result = self._compile(cell, executor._graph_executor, attempt)
            if result is not None:
                return result
            phase = kwargs.get("phase", "predict")
            if phase not in (done := self._phases.setdefault(cell, set())):
                done.add(phase)
                # With `parameter_broadcast=True`, this is how a compile ends.
                api._pynative_executor.parameter_broadcast(cell, phase)
            return phase, False

        def run_graph(executor: Any, cell: Any, *args: object, phase: str = "") -> Any:
            if phase in self._compiled:
                return self._compiled[phase].run(cell.get_parameters())
            values.refuse_missing(*args)
            return run_cell(executor, cell, *args, phase=phase)

        def call(cell: Any, *args: object, **kwargs: object) -> Any:
            cell.compile(*args, **kwargs)
            if cell not in self._phases or cell.compile_phase in self._compiled:
                return compile_and_run(cell, *args, **kwargs)
            with self._eagerly():
                return cell(*args, **kwargs)

        yield api._CellGraphExecutor, "compile", compile_graph
        yield api._CellGraphExecutor, "_exec_pip", run_graph
        yield nn.Cell, "compile_and_run", call

    def _function_patches(self) -> Iterator[Patch]:
        run_function = api._JitExecutor.__call__

        def call(jit: Any, *args: object, **kwargs: object) -> Any:
            inputs = args if jit.obj is None else args[1:]
            if mode.compiles and is_alone():  # one process compiles for many ranks in turn
                caller = state.current()
                jit._cell_cache_key_extend += f".rank{caller.rank}of{caller.size}"
            attempt = functools.partial(jit.compile, jit.fn.__name__, *inputs, **kwargs)
            owner = jit.obj if isinstance(jit.obj, nn.Cell) else jit.fn
            phase = self._compile(owner, jit._graph_executor, attempt)
            if phase is None:
                _refuse_transform(jit.fn)
                with self._eagerly():
                    return jit.fn(*args, **kwargs)
            if phase not in self._compiled:
                values.refuse_missing(*inputs)
                return run_function(jit, *args, **kwargs)
            if api._pynative_executor.requires_grad():
                raise UnsupportedError(
                    "a graph that is compiled for Ascend has no values, so PyNative mode cannot "
                    "take its gradient; put ms.grad or value_and_grad under ms.jit too"
                )
            return self._compiled[phase].run(jit._graph_executor.get_params(phase).values())

        yield api._JitExecutor, "__call__", call

    def patches(self) -> Iterator[Patch]:
        yield from self._cell_patches()
        yield from self._function_patches()
        # The other modes of capture run the function as they go, and cannot be stopped midway.
        yield jit_trace, "jit_context", self._tell
        yield PIJitCaptureContext, "__enter__", lambda capture: self._tell()
        yield PIJitCaptureContext, "__exit__", lambda *args: None


def _refuse_transform(function: Any) -> None:
    """Of MindSpore's transforms, only `grad` has a form that runs eagerly."""
    if function.__module__.startswith("mindspore.ops.") and function.__name__ != "after_grad":
        raise UnsupportedError(
            "fakehccl cannot serve a collective under vmap, jvp, jacfwd or jacrev, which exist "
            "only as graphs; use ms.grad or ms.vjp, and a loop"
        )


def patches() -> Iterator[Patch]:
    yield from _Router().patches()
    yield from probe.patches()
    yield from defaults.patches()
    yield from values.patches()
