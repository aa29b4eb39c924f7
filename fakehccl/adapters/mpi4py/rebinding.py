"""Points a program at the stand-in, though it imported the real `mpi4py.MPI` before the run.

A test module does that when it is collected. So for the length of a run, the globals of loaded
modules are rebound, and so are the attributes, closures and default arguments that hold
`COMM_WORLD`. That keeps `comm is MPI.COMM_WORLD` true, and serves classes and constants. Real
objects that are held anywhere else are left to `forwarding`. A rank that was read at import cannot
be corrected, so it makes the first MPI call of the run an error.
"""

from __future__ import annotations

import ast
import gc
import importlib
import linecache
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import CellType, FunctionType, ModuleType
from typing import Any

from collectives._diagnostics.callsite import Site
from fakehccl.adapters.imports import when_imported
from fakehccl.adapters.mpi4py import forwarding, session, settings
from fakehccl.adapters.mpi4py.data import pickling
from fakehccl.adapters.mpi4py.errors import refusing
from fakehccl.adapters.mpi4py.module import stand_in

__tracebackhide__ = True

_OURS = ("collectives.", "fakehccl.", "mpi4py")
_ON_TOP = ("mpi4py.MPI", "mpi4py.util", "mpi4py.futures", "mpi4py.typing")
_READS_RANK = re.compile(r"(.*)\.(?:rank|size|Get_rank\(\)|Get_size\(\))")


class _Uses:
    """Where the real module's objects are held. Looking takes long, so this is kept."""

    def __init__(self) -> None:
        self.seen: dict[str, ModuleType] = {}
        self.globals: list[tuple[dict[str, Any], str]] = []
        self.holders: list[Any] = []
        self.stale: list[Site] = []
        self.references: list[int] = []


_uses = _Uses()


def _is_ours(name: object) -> bool:
    return str(name).startswith(_OURS)


def _home(value: Any, name: str, real: ModuleType) -> tuple[str, str] | None:
    """The module of mpi4py that `value` comes from, and its name there; "" for the module."""
    kind = type(value)
    if kind is ModuleType:
        return (value.__name__, "") if value.__name__.startswith(_ON_TOP) else None
    if kind is int:  # MPI libraries differ in their constants
        return (real.__name__, name) if "_" in name and vars(real).get(name) == value else None
    if (
        kind is FunctionType
        or issubclass(kind, type)
        or kind.__name__ == "cython_function_or_method"
    ):
        home = str(getattr(value, "__module__", ""))
        return (home, value.__name__) if home.startswith(_ON_TOP) else None
    if kind.__module__ == real.__name__:
        return next(
            ((real.__name__, key) for key, each in vars(real).items() if each is value), None
        )
    return None


def find_uses(real: ModuleType) -> None:
    forwarding.prepare(real)
    for name, module in list(sys.modules.items()):
        is_new = _uses.seen.get(name) is not module or name == "__main__"
        is_searched = not _is_ours(name) or name.startswith("mpi4py.util.")
        if is_new and type(module) is ModuleType and is_searched:
            _uses.seen[name] = module
            _look_in(vars(module), real)
    targets = real, real.COMM_WORLD, real.COMM_SELF
    if _uses.references != list(map(sys.getrefcount, targets)):
        _uses.holders = _find_holders(real, targets)
        _uses.references = list(map(sys.getrefcount, targets))


def _find_holders(real: ModuleType, targets: tuple[object, ...]) -> list[Any]:
    holders = [each for each in gc.get_referrers(*targets) if _can_rebind(each)]
    # The collector tracks no dict or tuple that holds only handles and plain values.
    tracked = gc.get_objects()
    for found in gc.get_referents(*tracked):
        if type(found) is dict and not gc.is_tracked(found):
            holders += [found] * (real.Intracomm in map(type, found.values()))
    for found in tracked:
        if type(found) is FunctionType and found.__defaults__:
            holders += [found] * (real.Intracomm in map(type, found.__defaults__))
    return holders


def _can_rebind(holder: Any) -> bool:
    if type(holder) is dict:
        return not _is_ours(holder.get("__name__")) and holder is not sys.modules
    is_instance = hasattr(holder, "__dict__") and not isinstance(holder, type | ModuleType)
    return type(holder) is CellType or (is_instance and not _is_ours(type(holder).__module__))


def _look_in(names: dict[str, Any], real: ModuleType) -> None:
    found = [key for key, value in list(names.items()) if _home(value, key, real)]
    known = {key for place, key in _uses.globals if place is names} if found else set()
    _uses.globals += [(names, key) for key in found if key not in known]
    file = names.get("__file__") or ""
    if found and not known and (line := min(_lines_that_read_rank(file, names, real), default=0)):
        _uses.stale.append((file, line))


def _lines_that_read_rank(file: str, names: dict[str, Any], real: ModuleType) -> Iterator[int]:
    """Outside any function, as in `rank = comm.Get_rank()`."""
    try:
        nodes: list[ast.AST] = [ast.parse("".join(linecache.getlines(file)))]
    except SyntaxError:
        return
    while nodes:
        node = nodes.pop()
        if isinstance(node, ast.Attribute | ast.Call) and (
            read := _READS_RANK.fullmatch(ast.unparse(node))
        ):
            is_world = read[1].endswith("COMM_WORLD") or isinstance(names.get(read[1]), real.Comm)
            yield from [node.lineno] * is_world
        is_guarded = isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)
        if not is_guarded and not isinstance(
            node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
        ):
            nodes += ast.iter_child_nodes(node)


def _already_run(sites: list[Site]) -> list[Site]:
    """A script that starts a run has not yet reached the lines below that call."""
    reached = {
        frame.f_code.co_filename: line
        for frame, line in traceback.walk_stack(sys._getframe())
        if frame.f_code.co_name == "<module>"
    }
    return [(file, line) for file, line in sites if line <= reached.get(file, line)]


@contextmanager
def using_stand_in() -> Iterator[None]:
    """Entered when it is imported. Afterwards, drop the parts of mpi4py that imported it."""
    settings.read_variables()
    pickling.read_variables()
    with ExitStack() as undo:
        when_imported(undo, ["h5py"], lambda name: _refuse_parallel_h5py(undo))
        try:
            yield
        finally:
            if sys.modules.get("mpi4py.MPI") is stand_in():  # or else the real ones are back
                _take_modules()


def _refuse_parallel_h5py(undo: ExitStack) -> None:
    h5py = sys.modules["h5py"]
    if h5py.get_config().mpi:
        undo.callback(h5py.register_driver, "mpio", h5py._hl.files._drivers["mpio"])
        h5py.register_driver("mpio", refusing("h5py's driver 'mpio'", "C handles"))


def _take_modules() -> dict[str, ModuleType]:
    for name in _ON_TOP:
        vars(sys.modules["mpi4py"]).pop(name.partition(".")[2], None)
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith(_ON_TOP)}


@contextmanager
def rebound(real: ModuleType, is_fork: bool) -> Iterator[None]:
    if not (is_fork and _uses.seen):  # a fork cannot search the objects that it shares
        find_uses(real)
    with ExitStack() as undo:
        undo.callback(_put_back, _take_modules())
        undo.callback(session.stale_ranks.clear)
        session.stale_ranks[:] = _already_run(_uses.stale)
        importlib.import_module(real.__name__)
        for names, key in _uses.globals:
            if home := _home(names.get(key), key, real):
                module = importlib.import_module(home[0])
                _swap(undo, names, key, getattr(module, home[1], names[key]) if home[1] else module)
        new = stand_in()
        swaps = {
            id(real): new,
            id(real.COMM_WORLD): new.COMM_WORLD,
            id(real.COMM_SELF): new.COMM_SELF,
        }
        for holder in _uses.holders:
            _rebind_in(undo, holder, swaps)
        undo.enter_context(forwarding.forwarding(real))
        yield


def _rebind_in(undo: ExitStack, holder: Any, swaps: dict[int, Any]) -> None:
    if type(holder) is CellType:
        attributes = {"cell_contents": swaps.get(id(holder.cell_contents), holder.cell_contents)}
    elif type(holder) is FunctionType:
        defaults = tuple(swaps.get(id(value), value) for value in holder.__defaults__ or ())
        attributes = {"__defaults__": defaults or None}
    else:
        attributes, names = {}, holder if type(holder) is dict else vars(holder)
        for key in [key for key, value in names.items() if id(value) in swaps]:
            _swap(undo, names, key, swaps[id(names[key])])
        sys._clear_type_cache()  # the dict may be a class's
    for name, value in attributes.items():
        undo.callback(setattr, holder, name, getattr(holder, name))
        setattr(holder, name, value)


def _swap(undo: ExitStack, names: dict[Any, Any], key: Any, value: Any) -> None:
    undo.callback(sys._clear_type_cache)
    undo.callback(names.__setitem__, key, names[key])
    names[key] = value


def _put_back(modules: dict[str, ModuleType]) -> None:
    _take_modules()
    sys.modules.update(modules)
    for name in modules.keys() & set(_ON_TOP):
        setattr(sys.modules["mpi4py"], name.partition(".")[2], modules[name])
