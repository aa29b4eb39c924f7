"""Compiles a graph for Ascend, as far as the choice of kernels, and stands in for its runs."""

import contextvars
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from mindspore._c_expression import AutoParallelContext, GraphExecutor_
from mindspore.graph.api import _DEFAULT_JIT_CONFIG, _pynative_executor

from fakehccl.adapters.mindspore import groups
from fakehccl.adapters.mindspore.compiler import calls, defaults, mindir, native, values
from fakehccl.adapters.mindspore.refusals import communicating_primitives
from fakehccl.hccl import manage

__tracebackhide__ = True


def _rank_in(group: str) -> int:
    return groups.members_of(group).index(groups.compiled_rank())


def _size_of(group: str) -> int:
    return len(groups.members_of(group))


def _create_group(group: str, members: tuple[int, ...]) -> None:
    groups.compiler_groups[group] = members


_ANSWERS = native.Answers(_create_group, _rank_in, _size_of)


@contextmanager
def for_ascend() -> Iterator[None]:
    """Compile in this block."""
    # The compiler asks from threads of its own too, which do not know the rank of a dry run.
    context, ask = contextvars.copy_context(), groups.ask
    _pynative_executor.sync()
    defaults.fill_in()
    with (
        mock.patch.object(groups, "ask", lambda *args: context.copy().run(ask, *args)),
        mock.patch.dict(os.environ, MS_DEV_PRECOMPILE_ONLY="1"),
        native.targeting_ascend(_ANSWERS),
    ):
        _forget_world(groups.size_of(manage.WORLD))
        yield


def _nothing() -> int:
    return 0


vars(_nothing)["__jit_function__"] = True


@functools.lru_cache(maxsize=1)
def _forget_world(size: int) -> None:
    """The compiler keeps the last graph's world, so this must run whenever `size` changes.

    It lets go of them only at the end of a compile, and only under the flag for MindSpore's own
    tests. That flag also drops the check of `device_num`, so it is set for an empty graph alone.
    """
    parallel, executor = AutoParallelContext.get_instance(), GraphExecutor_.get_instance()
    outer = parallel.get_parallel_mode()
    parallel.set_parallel_mode("stand_alone")
    parallel.set_hccl_test_avaible(True)
    try:
        executor.compile(_nothing, (), {}, "fakehccl.empty", _DEFAULT_JIT_CONFIG)
    finally:
        parallel.set_hccl_test_avaible(False)
        parallel.set_parallel_mode(outer)


class CompiledGraph:
    """Compiling makes one step's calls, and so does each run after the first."""

    def __init__(self, export: Callable[[], bytes], rank: int) -> None:
        self._export = export
        self._rank = rank
        self._has_run = False
        self._problem = ""
        self._make_calls()

    @functools.cached_property
    def _graph(self) -> mindir.Graph | None:
        names = {primitive.__name__ for primitive in communicating_primitives()}
        try:
            data = self._export()
        except RuntimeError as error:
            self._problem = str(error).partition("\n")[0]
            return None
        return mindir.read(data, names)

    def _make_calls(self) -> None:
        if not calls.are_wanted():
            return
        if self._graph is None:
            raise calls.unknowable(f"MindSpore will not export it ({self._problem})")
        calls.make_calls(self._graph, self._rank)

    def run(self, parameters: Iterable[Any]) -> Any:
        if self._has_run:
            self._make_calls()
        self._has_run = True
        graph = self._graph
        for parameter in parameters:
            if graph is None or parameter.name in graph.written:
                values.forget(parameter)
        return values.result(graph.output if graph else values.UNKNOWN)
