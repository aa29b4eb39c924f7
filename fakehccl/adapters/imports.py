"""Acts on a framework at the moment when a program first imports it."""

from __future__ import annotations

import copy
import functools
import gc
import importlib.util
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

from fakehccl.adapters.registry import ADAPTERS, Adapter, hidden_packages, loaded
from fakehccl.jobs.user_code import UserCode

__tracebackhide__ = True

IMPORT_THRESHOLDS = (10_000, 2**30, 2**30)
"""With these, the garbage collector visits each new object once, and makes no full collection."""


@contextmanager
def for_each_framework(callback: Callable[[Adapter], object]) -> Iterator[None]:
    """Call back for the frameworks that are loaded, and for each that loads inside the block."""
    awaited = {adapter.package: adapter for adapter in ADAPTERS}
    for adapter in loaded():
        callback(awaited.pop(adapter.package))
    with (
        after_import(awaited, lambda name: callback(awaited[name])),
        _first_in_line(_FrameworkFirst()),
    ):
        yield


def after_import(
    names: Iterable[str], callback: Callable[[str], object]
) -> AbstractContextManager[None]:
    """Within this block, call back with the name of each of these modules once it has loaded."""
    return _first_in_line(_AfterImport(names, callback))


def when_imported(
    stack: ExitStack, names: Collection[str], callback: Callable[[str], object]
) -> None:
    """Call back for the modules that are loaded, and for each that loads until `stack` closes."""
    present = [name for name in names if name in sys.modules]
    if awaited := set(names).difference(present):
        stack.enter_context(after_import(awaited, callback))
    for name in present:
        callback(name)


@contextmanager
def importing_quickly() -> Iterator[None]:
    """Put off full garbage collections. They take a fifth of a framework's import, for nothing."""
    before = gc.get_threshold()
    if before == IMPORT_THRESHOLDS or not before[0]:  # 0 means that the program wants none
        yield
        return
    gc.set_threshold(*IMPORT_THRESHOLDS)
    try:
        yield
    finally:
        if gc.get_threshold() == IMPORT_THRESHOLDS:  # unless a module has chosen its own
            gc.set_threshold(*before)


def quick_framework_imports() -> AbstractContextManager[None]:
    """Within this block, frameworks and their libraries load under `importing_quickly`."""
    slow = [adapter.slow_preload[0] for adapter in ADAPTERS if adapter.slow_preload]
    hook = _AfterImport([*hidden_packages(), *slow], lambda name: None, importing_quickly)
    return _first_in_line(hook)


@contextmanager
def _first_in_line(hook: Any) -> Iterator[None]:
    sys.meta_path.insert(0, hook)
    try:
        yield
    finally:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not hook]


_user_code = functools.cache(UserCode)


def is_users_frame(frame: FrameType) -> bool:
    is_script = frame.f_globals.get("__name__") in ("__main__", "__mp_main__")
    return is_script or _user_code().includes(frame.f_code.co_filename)


def is_asked_by_user() -> bool:
    """For a finder: whether the import under way is in the user's own code, not a library's."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(
        ("importlib", "_frozen_importlib", "fakehccl.adapters.")
    ):
        frame = frame.f_back
    return is_users_frame(frame)


class _FrameworkFirst:
    """A program may import a vendor's package before the framework whose adapter offers it."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        for adapter in ADAPTERS:
            is_early = name in adapter.stand_ins and adapter.package not in sys.modules
            if is_early and is_asked_by_user():
                importlib.import_module(adapter.package)
                return importlib.util.find_spec(name)
        return None


class _AfterImport:
    """A finder that finds nothing of its own, and calls back once each named module has run."""

    def __init__(
        self,
        names: Iterable[str],
        callback: Callable[[str], object],
        around: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """Each module runs inside `around()`."""
        self._awaited = set(names)
        self._callback, self._around = callback, around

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
            with self._around():
                original.exec_module(module)
            self._awaited.discard(name)
            self._callback(name)

        loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
