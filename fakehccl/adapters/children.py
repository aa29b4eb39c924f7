"""Keeps a process that a served program has started from forming a group with no checks.

A fork inherits our patches, but it is not the rank that they serve. A process started by "spawn" or
"forkserver" has none of them, and would use the framework's own backends. So we add an entry to the
data that multiprocessing sends it, which is unpickled before the script is imported again. The
entry installs only refusals: workers that form no group run as they would without us.
"""

from __future__ import annotations

import atexit
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from fakehccl.adapters.imports import when_imported
from fakehccl.adapters.registry import ADAPTERS

__tracebackhide__ = True

_served_pid: int | None = None


def is_unserved_child() -> bool:
    """Whether this process descends from one that we serve, and is not served itself."""
    return _served_pid not in (None, os.getpid())


@contextmanager
def guarding_children(served_pid: int) -> Iterator[None]:
    """Within this block, the processes that this one starts know that they are not served."""
    global _served_pid

    def patch(name: str) -> None:
        spawn: Any = sys.modules[name]
        real = spawn.get_preparation_data
        spawn.get_preparation_data = lambda name: _with_guard(real(name))
        stack.callback(setattr, spawn, "get_preparation_data", real)

    outer, _served_pid = _served_pid, served_pid
    try:
        with ExitStack() as stack:
            when_imported(stack, ["multiprocessing.spawn"], patch)
            yield
    finally:
        _served_pid = outer


class _CalledOnLoad:
    """Unpickling this calls the function."""

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _with_guard(data: dict[str, Any]) -> dict[str, Any]:
    # multiprocessing sets the path only after unpickling, and we may not be importable without it.
    child_sys = _CalledOnLoad(importlib.import_module, "sys")
    set_path = _CalledOnLoad(setattr, child_sys, "path", data["sys_path"])
    return {**data, "fakehccl": (set_path, _CalledOnLoad(_guard_this_process, _served_pid))}


def _guard_this_process(served_pid: int) -> None:
    if _served_pid is not None:  # the launcher sends the same data to the ranks of `spawn`
        return
    modules = {each.package: each.refusals_module for each in ADAPTERS if each.refusals_module}

    def refuse(package: str) -> None:
        stack.enter_context(importlib.import_module(modules[package]).refusing_unserved())

    atexit.register((stack := ExitStack()).close)
    stack.enter_context(guarding_children(served_pid))
    when_imported(stack, modules, refuse)
