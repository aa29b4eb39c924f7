"""Gives each emulated rank its own `__main__` and its own copy of the user's modules."""

import sys
from importlib import _bootstrap
from importlib.machinery import EXTENSION_SUFFIXES
from types import ModuleType
from typing import Any, NamedTuple

from fakehccl.launcher.user_code import FRAMEWORKS, UserCode
from fakehccl.runtime.engines.swap import ProcessState

_import_system: Any = _bootstrap


class _Imports(NamedTuple):
    modules: dict[str, ModuleType]
    locks: dict[str, Any]
    """A rank may wait in a call halfway through an import, and must not lock the others out."""


class UserModules(ProcessState):
    def __init__(self, user_code: UserCode) -> None:
        self._user_code = user_code
        self._private = {"__main__", "__mp_main__"}
        self._judged = set(self._private)
        self._shared_packages = set(FRAMEWORKS)
        self._fingerprint: tuple[int, str] | None = None

    def initial(self, rank: int, callers: _Imports) -> _Imports:
        return _Imports({}, {})

    def capture(self, installed: _Imports | None) -> _Imports:
        if self._fingerprint != _fingerprint():
            self._judge_new_modules()
        modules = {name: sys.modules[name] for name in self._private if name in sys.modules}
        return _Imports(modules, _import_system._module_locks)

    def install(self, saved: _Imports) -> None:
        for name in self._private - saved.modules.keys():
            sys.modules.pop(name, None)
        sys.modules.update(saved.modules)
        _import_system._module_locks = saved.locks
        self._fingerprint = _fingerprint()

    def _judge_new_modules(self) -> None:
        modules = sys.modules.copy()
        paths = {name: _path_of(modules[name]) for name in modules.keys() - self._judged}
        self._judged.update(paths)
        # Compiled code cannot be loaded twice, and it ties the rest of its package to one copy.
        compiled = (name for name, path in paths.items() if path.endswith((*EXTENSION_SUFFIXES,)))
        self._shared_packages.update(name.partition(".")[0] for name in compiled)
        for name, path in paths.items():
            is_shared = not path or name.partition(".")[0] in self._shared_packages
            if not is_shared and self._user_code.includes(path):
                self._private.add(name)


def _fingerprint() -> tuple[int, str]:
    """Changes with any import, and is far cheaper than a look at thousands of names."""
    return len(sys.modules), next(reversed(sys.modules))


def _path_of(module: object) -> str:
    """The module's file, or a namespace package's folder. Lazy modules are not woken."""
    if not issubclass(type(module), ModuleType):
        return ""
    names = object.__getattribute__(module, "__dict__")
    return str(names.get("__file__") or next(iter(names.get("__path__") or ()), ""))
