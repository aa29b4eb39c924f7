"""Replaces methods of the real mpi4py's classes, for the length of a block.

The real classes are immutable, so their dicts are changed directly. A method that was bound before
the block holds its function in a read-only field, which is written through ctypes.
"""

from __future__ import annotations

import ctypes
import gc
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import MethodType
from typing import Any

from collectives.errors import UnsupportedError

__tracebackhide__ = True


class BoundMethods:
    """The methods in this process that are bound from some functions."""

    def __init__(self, functions: Iterable[object]) -> None:
        self._functions = {id(function): function for function in functions}
        self._references: list[int] = []
        self._methods: list[weakref.ref[MethodType]] = []

    def search(self) -> None:
        """Binding a function adds a reference to it, so the heap is searched only after that."""
        references = list(map(sys.getrefcount, self._functions.values()))
        if references != self._references or len(self.found()) != len(self._methods):
            self._references = references
            self._methods = [
                weakref.ref(found)
                for found in gc.get_objects()
                if type(found) is MethodType and id(found.__func__) in self._functions
            ]

    def found(self) -> list[MethodType]:
        return [method for reference in self._methods if (method := reference()) is not None]


@contextmanager
def replacing(kind: type, attributes: Mapping[str, object]) -> Iterator[None]:
    (names,) = gc.get_referents(vars(kind))
    before = {name: names[name] for name in attributes if name in names}
    names.update(attributes)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))
    try:
        yield
    finally:
        names.update(before)
        for name in attributes.keys() - before.keys():
            del names[name]
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))


@contextmanager
def calling(method: MethodType, function: Callable[..., Any]) -> Iterator[None]:
    """Swap `method.__func__`, its first field. This frame keeps the new function alive."""
    field = ctypes.c_void_p.from_address(id(method) + object.__basicsize__)
    real = field.value
    if real != id(method.__func__):
        raise UnsupportedError(
            f"{method!r} was bound before these ranks began, and cannot be redirected on this "
            "version of Python. Look the method up inside the function or test"
        )
    field.value = id(function)
    try:
        yield
    finally:
        field.value = real
