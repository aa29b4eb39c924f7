"""Gives a `ranks` test that leaves some MPI processes idle a `COMM_WORLD` of its own ranks.

A collective on the real one would wait for the idle processes for ever. A program may keep that
object anywhere, so the methods of its class are replaced, and not the name. They make the call on a
communicator of the test's ranks instead.

Those ranks are the first processes, and have the same numbers in both communicators. So messages
stay on the real one, where a fixture may have posted the other end. Attributes stay too: a program
may have set them before the test, and Open MPI gives `TAG_UB` to no other communicator.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from importlib import import_module
from numbers import Integral
from typing import Any

import pytest

from collectives import Communicator
from collectives._calls import access
from collectives.mpi.world import load
from fakehccl.adapters.mpi4py import forwarding
from fakehccl.adapters.mpi4py.patching import BoundMethods, calling, replacing

__tracebackhide__ = True

_UNCHANGED = re.compile(r"^_|buffer|attr|name|errhandler|et_info|rank|abort|free")
_MESSAGES = re.compile("send|recv|probe")
_PROPERTIES = ("size", "group", "handle")
_CONSTRUCTORS = {
    "Win": ("Create", "Allocate", "Allocate_shared", "Create_dynamic"),
    "File": ("Open",),
}
_FUNCTIONS = {"mpi4py.MPI": ("_addressof", "_handleof"), "mpi4py.util.pkl5": ("_commctx_intra",)}


class _Redirection:
    """The replacements for mpi4py's methods. Outside a test they act as the real ones."""

    def __init__(self) -> None:
        self._mpi = mpi = load()
        self.target: Any = None
        forwarding.read_classes(mpi)  # a test may call fakehccl.run, which needs the real methods
        self.attributes: dict[type, dict[str, Any]] = {
            kind: {
                name: self._check_peers(method)
                if _MESSAGES.search(name.lower())
                else self._redirect(method, sends_objects=name.islower())
                for name, method in vars(kind).items()
                if callable(method) and not _UNCHANGED.search(name.lower())
            }
            for kind in (mpi.Comm, mpi.Intracomm)
        }
        self.methods = {
            method.__wrapped__: method
            for methods in self.attributes.values()
            for method in methods.values()
        }
        self.bound = BoundMethods(self.methods)
        for name in _PROPERTIES:
            self.attributes[mpi.Comm][name] = property(self._redirect(vars(mpi.Comm)[name].__get__))
        for owner, names in _CONSTRUCTORS.items():
            kind = getattr(mpi, owner)
            self.attributes[kind] = {
                name: classmethod(self._redirect(vars(kind)[name].__func__)) for name in names
            }
        self.functions = [
            (module, name, self._redirect(getattr(module, name)))
            for module in map(import_module, _FUNCTIONS)
            for name in _FUNCTIONS[module.__name__]
        ]

    def _redirect(self, function: Callable[..., Any], *, sends_objects: bool = False) -> Any:
        @wraps(function)
        def redirected(*args: Any, **kwargs: Any) -> Any:
            if sends_objects:  # COMM_WORLD may be one, and its replacement cannot be pickled
                return function(*map(self._swap, args[:1]), *args[1:], **kwargs)
            named = {name: self._swap(value) for name, value in kwargs.items()}
            return function(*map(self._swap, args), **named)

        return redirected

    def _check_peers(self, function: Callable[..., Any]) -> Any:
        """The real communicator would take an idle process as a peer, and a later test suffer."""
        parameters = enumerate(inspect.signature(function).parameters)
        peers = [(index, name) for index, name in parameters if name in ("dest", "source")]

        @wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            if self.target is not None and args[:1] == (self._mpi.COMM_WORLD,):
                for index, name in peers:
                    peer = args[index] if index < len(args) else kwargs.get(name, 0)
                    if isinstance(peer, Integral) and int(peer) >= self.target.size:
                        raise self._mpi.Exception(self._mpi.ERR_RANK)
            return function(*args, **kwargs)

        return checked

    def _swap(self, value: Any) -> Any:
        mpi, target = self._mpi, self.target
        if target is None or not isinstance(value, mpi.Comm):
            return value
        if value is mpi.COMM_WORLD:
            return target
        # A copy of the handle keeps its class, since `Dup` returns one of that class.
        return mpi.Comm.__new__(type(value), target) if value == mpi.COMM_WORLD else value


_redirection = cache(_Redirection)


@contextmanager
def shrunk_to(members: Any, comm: Communicator) -> Iterator[None]:
    """`members` is an mpi4py communicator, whose processes all enter. `comm` is their world."""
    from collectives.mpi import backend, process  # these start MPI

    redirection, handle = _redirection(), access.open_backend(comm, "COMM_WORLD")
    assert isinstance(handle, backend.MpiBackend)
    redirection.bound.search()
    with ExitStack() as undo, pytest.MonkeyPatch.context() as patch:
        target = members.Dup()  # so that a test's unmatched calls cannot reach the next test
        undo.callback(target.Free)
        patch.setattr(redirection, "target", target)
        patch.setattr(process, "whole_job", lambda timeout: handle._job)  # for from_mpi4py
        for module, name, function in redirection.functions:
            patch.setattr(module, name, function)
        for method in redirection.bound.found():
            undo.enter_context(calling(method, redirection.methods[method.__func__]))
        for kind, attributes in redirection.attributes.items():
            undo.enter_context(replacing(kind, attributes))
        yield
