"""Forwards calls on the real mpi4py's objects to the stand-in, for the length of a run.

A program may keep the real `COMM_WORLD` where no name can be rebound: in a tuple, a bound method or
an extension module. Each rank would then be rank 0 of a world of one. So the attributes of the real
classes are replaced instead. In a rank, a predefined handle acts as the stand-in's handle of that
name. Any other handle, such as a `Dup` of `COMM_WORLD`, is refused: in a world of one there is no
telling which ranks it was meant to have. Threads outside the run still get the real attributes.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import GetSetDescriptorType, ModuleType
from typing import Any

from collectives.errors import UnsupportedError
from fakehccl.adapters.mpi4py.handles import PREDEFINED
from fakehccl.adapters.mpi4py.module import stand_in
from fakehccl.adapters.mpi4py.patching import BoundMethods, calling, replacing
from fakehccl.adapters.mpi4py_import import intercepting, rank_detector

__tracebackhide__ = True

_BASES = ("Comm", "Group", "Datatype", "Op", "Request", "Win", "File")
_USED_BY_STAND_IN = ("__class__", "_state", "_null", "_live", "_map", "_members")
"""With these, the stand-in accepts a real handle as an argument."""
_MPI_BACKEND = "collectives.mpi."


class _RealModule:
    """The real module's classes and predefined handles, read before anything is replaced."""

    def __init__(self, module: ModuleType) -> None:
        names = vars(module)
        bases = tuple(names[name] for name in _BASES)
        self.classes = [
            kind for kind in names.values() if isinstance(kind, type) and issubclass(kind, bases)
        ]
        # Not a dict, which `rebinding` would find and change.
        self.handles = [(name, each) for name, each in names.items() if isinstance(each, bases)]
        self.names = {id(handle): name for name, handle in self.handles}
        self.bound = BoundMethods(
            function
            for kind in self.classes
            for name, function in vars(kind).items()
            if not name.startswith("_") and callable(function)
        )
        self.is_in_rank: Callable[[], bool] = lambda: False
        self.attributes = {kind: self._attributes_for(kind) for kind in self.classes}

    def counterpart(self, handle: Any) -> Any:
        """The stand-in's handle for a real one."""
        name = self.names.get(id(handle)) or next(
            (name for name, each in self.handles if each == handle), None
        )
        if name not in PREDEFINED:
            what = f"MPI.{name}" if name else f"this MPI.{type(handle).__name__}"
            raise UnsupportedError(
                f"{what} was made by the real MPI, in a world of one, before these ranks began. "
                "Make it inside the function or test, or run the whole program with "
                "`fakehccl run -n N` or `pytest --emulate-mpi N`"
            )
        return PREDEFINED[name]

    def call(self, function: Any, handle: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_in_rank() and not _is_called_by_mpi_backend():
            return getattr(self.counterpart(handle), function.__name__)(*args, **kwargs)
        return function(handle, *args, **kwargs)

    def _attributes_for(self, kind: type) -> dict[str, _Attribute]:
        attributes = {
            name: (_Property if isinstance(real, GetSetDescriptorType) else _Attribute)(
                self, kind, name, real
            )
            for name, real in vars(kind).items()
            if not name.startswith("_") and name.lower() != "free"  # a finalizer may call that
        }
        added = list(_USED_BY_STAND_IN) if kind.__name__ in _BASES else []
        added += ["_as_communicator"] if kind.__name__ == "Intracomm" else []
        for name in added:
            attributes[name] = _Attribute(self, kind, name, vars(object).get(name))
        return attributes


class _Attribute:
    """Takes the place of a method in a real class. `real` is None if the class had none."""

    def __init__(self, module: _RealModule, kind: type, name: str, real: Any) -> None:
        self._module, self._kind, self._name, self._real = module, kind, name, real

    def __get__(self, handle: Any, owner: type | None = None) -> Any:
        name, real = self._name, self._real
        if self._module.is_in_rank() and (real is None or not _is_called_by_mpi_backend()):
            theirs = getattr(stand_in(), self._kind.__name__)
            if name == "__class__":  # for isinstance, which must not raise
                return getattr(stand_in(), type(handle).__name__, theirs)
            return getattr(theirs if handle is None else self._module.counterpart(handle), name)
        if real is None:
            raise AttributeError(name)
        return real.__get__(handle, owner) if hasattr(real, "__get__") else real


class _Property(_Attribute):
    def __set__(self, handle: Any, value: Any) -> None:
        if self._module.is_in_rank():
            setattr(self._module.counterpart(handle), self._name, value)
        else:
            self._real.__set__(handle, value)


def _is_called_by_mpi_backend(depth: int = 2) -> bool:
    """It has real communicators of its own, and the collector may close one on a rank's thread."""
    return str(sys._getframe(depth).f_globals.get("__name__")).startswith(_MPI_BACKEND)


read_classes = cache(_RealModule)


def prepare(real: ModuleType) -> None:
    """Call this before a run. A forked rank cannot search the objects that it shares."""
    read_classes(real).bound.search()


@contextmanager
def forwarding(real: ModuleType) -> Iterator[None]:
    """Inside the block, a rank that uses `real` gets the stand-in. Call `prepare` first."""
    module = read_classes(real)
    module.is_in_rank = rank_detector()
    with ExitStack() as undo:
        for method in module.bound.found():
            undo.enter_context(calling(method, partial(module.call, method.__func__)))
        for kind, attributes in module.attributes.items():
            undo.enter_context(replacing(kind, attributes))
        undo.enter_context(intercepting(real, partial(_module_attribute, real)))
        yield


def _module_attribute(real: ModuleType, name: str) -> Any:
    if _is_called_by_mpi_backend(depth=3):
        return ModuleType.__getattribute__(real, name)
    return getattr(stand_in(), name)
