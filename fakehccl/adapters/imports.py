"""Acts on a framework at the moment when a program first imports it."""

from __future__ import annotations

import copy
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType

from fakehccl.adapters.registry import ADAPTERS, Adapter, loaded

__tracebackhide__ = True


@contextmanager
def for_each_framework(callback: Callable[[Adapter], object]) -> Iterator[None]:
    """Call back for the frameworks that are loaded, and for each that loads inside the block."""
    awaited = {adapter.package: adapter for adapter in ADAPTERS}
    for adapter in loaded():
        callback(awaited.pop(adapter.package))
    with after_import(awaited, lambda name: callback(awaited[name])):
        yield


@contextmanager
def after_import(names: Iterable[str], callback: Callable[[str], object]) -> Iterator[None]:
    hook = _AfterImport(names, callback)
    sys.meta_path.insert(0, hook)
    try:
        yield
    finally:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not hook]


class _AfterImport:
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
        original = spec.loader
        loader = spec.loader = copy.copy(original)  # a loader may serve other modules too

        def exec_module(module: ModuleType) -> None:
            spec.loader = module.__loader__ = original
            original.exec_module(module)
            self._awaited.discard(name)
            self._callback(name)

        loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
