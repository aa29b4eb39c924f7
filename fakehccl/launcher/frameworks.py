"""Swaps us in for a framework's comm layer, at the moment when a script first imports it."""

from __future__ import annotations

import copy
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING

from fakehccl.adapters import hccl_test

if TYPE_CHECKING:
    from fakehccl.launcher.launch import Launch

__tracebackhide__ = True


def _serve_torch(launch: Launch) -> AbstractContextManager[object]:
    from fakehccl.adapters.torch.launching import serve

    return serve(launch)


def _serve_mindspore(launch: Launch) -> AbstractContextManager[object]:
    from fakehccl.adapters.mindspore import swap_in

    return swap_in()


_ADAPTERS = {"torch": _serve_torch, "mindspore": _serve_mindspore}


@contextmanager
def serving_frameworks(launch: Launch) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(hccl_test.importable())
        hook = AfterImport(_ADAPTERS, lambda name: stack.enter_context(_ADAPTERS[name](launch)))
        sys.meta_path.insert(0, hook)
        stack.callback(sys.meta_path.remove, hook)
        yield


class AfterImport:
    """A finder that finds nothing of its own, and calls back once each named module has run."""

    def __init__(self, names: Iterable[str], callback: Callable[[str], object]) -> None:
        self._awaited = set(names)
        self._callback = callback

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._awaited:
            return None
        self._awaited.remove(name)  # so that the search passes this finder by
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._awaited.add(name)
        # A folder that merely has the framework's name is a namespace package, with no origin.
        if spec is None or spec.loader is None or spec.origin is None:
            return spec
        loader = spec.loader = copy.copy(spec.loader)  # a loader may serve other modules too

        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            loader.exec_module(module)
            self._awaited.discard(name)
            self._callback(name)

        loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
