"""Puts the stand-ins in place for the length of a run, and takes them away."""

from __future__ import annotations

import functools
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from fakehccl.adapters.imports import when_imported
from fakehccl.races import aliases, commands, files, forks, hdf5, reporters, sockets, stores
from fakehccl.races.accesses import Kind
from fakehccl.races.history import History
from fakehccl.runtime.engines.process.remote import Connection

__tracebackhide__ = True

StandIn = Callable[..., Any]


def _whole(kind: Kind, position: int, name: str) -> StandIn:
    return partial(files.whole_access, kind, position, name)


_SAFE_OPEN = {"safe_open": _whole(Kind.READ, 0, "filename")}
_SAFETENSORS = {"serialize_file": _whole(Kind.WRITE, 1, "filename"), **_SAFE_OPEN}
_SAVE_SCRIPT = _whole(Kind.WRITE, 1, "f")
_LOOK, _LIST = partial(files.look, False), partial(files.look, True)

# By module, and function or Class.method. Where a library has a choice, the name is one that it
# looks up at each call, so that it does not matter how the public function was imported.
_STAND_INS: dict[str, dict[str, StandIn]] = {
    "builtins": {"open": files.open_file},
    "io": {"open": files.open_file},
    "os": {
        "open": files.open_descriptor,
        "close": files.close_descriptor,
        "mkdir": files.make_folder,
        "remove": files.remove,
        "unlink": files.remove,
        "rmdir": files.remove_folder,
        "rename": files.rename,
        "replace": files.rename,
        "link": files.link,
        "symlink": files.link,
        "stat": _LOOK,
        "access": _LOOK,
        "listdir": _LIST,
        "scandir": _LIST,
        "write": sockets.write_to_pipe,
        "read": sockets.read_from_pipe,
        "system": commands.run,
    },
    "subprocess": {"run": commands.run, "call": commands.run},
    "socket": sockets.STAND_INS,
    "ssl": sockets.TLS_STAND_INS,
    "h5py._hl.files": {"make_fid": hdf5.open_file, "File.close": hdf5.close_file},
    "torch.distributed": stores.STAND_INS,
    "torch.jit": {"load": _whole(Kind.READ, 0, "f")},
    "torch.jit._script": {"RecursiveScriptModule.save": _SAVE_SCRIPT},
    "fcntl": {"flock": files.lock, "lockf": files.lock},
    "bz2": {"_builtin_open": files.open_file},
    "tarfile": {"bltn_open": files.open_file},
    "numpy.lib._datasource": {"open": files.open_text},
    "safetensors": _SAFETENSORS,
    "safetensors.numpy": _SAFETENSORS,
    "safetensors.paddle": _SAFETENSORS,
    "safetensors.torch": _SAFETENSORS,
    "torch.serialization": {"_open_zipfile_writer": files.open_writer},
    "mindspore.train.serialization": {"_exec_save": _whole(Kind.WRITE, 0, "ckpt_file_name")},
}


class _Intercepted:
    """Not a function, since a class that keeps `open` as an attribute would get a method."""

    def __init__(self, name: str, real: Callable[..., Any], stand_in: StandIn) -> None:
        functools.update_wrapper(self, real, updated=())
        self._name, self._real, self._stand_in = name, real, stand_in

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        try:
            if (report := reporters.current()) is None:
                return self._real(*args, **options)
            return self._stand_in(report, self._real, *args, **options)
        except OSError as error:
            if hasattr(self._real, "__code__"):
                raise
            # Raised anew, or tracebacks would show the stand-in as where it went wrong.
            raise error.with_traceback(None)  # noqa: B904 (it is the same error)

    def __eq__(self, other: object) -> bool:
        """So that `os.stat in os.supports_fd` and the like still hold."""
        return self._real == getattr(other, "_real", other)

    def __hash__(self) -> int:
        return hash(self._real)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, self._real)  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._name,)


def _intercepted_method(real: Callable[..., Any], stand_in: StandIn) -> Callable[..., Any]:
    @functools.wraps(real)
    def method(*args: Any, **options: Any) -> Any:
        if (report := reporters.current()) is None:
            return real(*args, **options)
        return stand_in(report, real, *args, **options)

    return method


class _Installer:
    """Runs may nest, or go on in several threads. The first patches, and the last restores."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._users = 0
        self._undo = ExitStack()
        self._by_real: dict[int, _Intercepted] = {}
        self._methods: dict[tuple[type, str], Any] = {}
        """Kept between runs, as making them would take much of a small run's time."""

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                when_imported(self._undo, _STAND_INS, self._patch)
                self.rebind(aliases.in_modules())

    def __exit__(self, *details: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._undo.close()
                self._by_real.clear()

    def rebind(self, places: Iterable[tuple[dict[str, Any], str]]) -> None:
        """Put the stand-in in those of these globals that hold a real function."""
        for names, name in places:
            if (ours := self._by_real.get(id(names.get(name)))) is not None:
                names[name] = ours
                self._undo.callback(_restore, names, name, ours)

    def _patch(self, module: str) -> None:
        names = getattr(sys.modules[module], "__dict__", {})
        for name, stand_in in _STAND_INS[module].items():
            owner, _, method = name.rpartition(".")
            if hasattr(names.get(owner), method) and owner:
                self._patch_method(names[owner], method, stand_in)
            elif name in names:
                real = names[name]
                real = real._real if isinstance(real, _Intercepted) else real
                ours = _Intercepted(f"{module}:{name}", real, stand_in)
                names[name] = self._by_real[id(real)] = ours
                self._undo.callback(_restore, names, name, ours)

    def _patch_method(self, owner: type, name: str, stand_in: StandIn) -> None:
        real, own = getattr(owner, name), vars(owner).get(name)
        method = self._methods.get((owner, name))
        if method is None or method.__wrapped__ is not real:
            method = self._methods[owner, name] = _intercepted_method(real, stand_in)

        def restore() -> None:
            if vars(owner).get(name) is method:
                delattr(owner, name) if own is None else setattr(owner, name, own)

        setattr(owner, name, method)
        self._undo.callback(restore)


def _restore(names: dict[str, Any], name: str, ours: _Intercepted) -> None:
    if names.get(name) is ours:
        names[name] = ours._real


_patches = _Installer()


@contextmanager
def watching_shared_ranks(history: History | None) -> Iterator[None]:
    """Enter this before a run of threads or greenlets starts, whose ranks copy the context."""
    token = reporters.run_in_this_process.set(history)
    try:
        with nullcontext() if history is None else _patches:
            yield
    finally:
        reporters.run_in_this_process.reset(token)


def watch_process_rank(connection: Connection, fail: Callable[[BaseException], object]) -> None:
    """Watch this process from now on."""
    from fakehccl.races.primitives import watch_primitives  # multiprocessing is slow to import

    reporters.run_in_this_process.set(None)  # this may be a fork of such a rank
    reporters.of_this_process = reporters.ProcessReporter(connection, fail)
    sockets.unwatch(connection.link.socket)
    _patches.__enter__()
    watch_primitives()
    forks.watch_forks()


def watch_globals_of(program: object) -> None:
    """For a process rank whose program came pickled."""
    _patches.rebind(aliases.in_function(program))
