"""The user's program: a file or a `-m` module, run as `python` would run it."""

import builtins
import importlib.util
import os
import sys
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, Self

__tracebackhide__ = True

_MODULE_HINT = "-m takes a name such as package.train, with no .py"


@dataclass(frozen=True)
class Script:
    name: str
    args: tuple[str, ...]
    is_module: bool
    location: str
    """The file; for a module, the file or folder of its top-level package."""
    import_root: str

    @classmethod
    def from_file(cls, name: str, args: list[str]) -> Self:
        if not os.path.isfile(name):
            problem = "is not a file" if os.path.exists(name) else "does not exist"
            raise ValueError(
                f"the script {name!r} {problem}; give the path of a Python file, or -m and a module"
            )
        root = os.path.dirname(os.path.realpath(name))
        return cls(name, tuple(args), False, os.path.abspath(name), root)

    @classmethod
    def from_module(cls, name: str, args: list[str]) -> Self:
        # Only the top is looked up: to go deeper would run the user's code outside any rank.
        top, root = name.partition(".")[0], os.getcwd()
        spec = top and (
            PathFinder.find_spec(top, [root, *sys.path]) or importlib.util.find_spec(top)
        )
        if not spec:
            raise ValueError(f"no module named {name!r} is here or installed; {_MODULE_HINT}")
        if top != name and spec.submodule_search_locations is None:
            raise ValueError(f"{top!r} is not a package, so there is no {name!r}; {_MODULE_HINT}")
        location = next(iter(spec.submodule_search_locations or ()), spec.origin or "")
        return cls(name, tuple(args), True, location, root)

    def prepare_process(self) -> None:
        """Put the script's folder where `python` has put the launcher's."""
        sys.path[: 0 if sys.flags.safe_path else 1] = [self.import_root]

    def run(self, as_name: str = "__main__") -> None:
        """Compile afresh for each rank, as `torch.compile` keys its caches by code object."""
        module = ModuleType(as_name)
        sys.modules["__main__"] = sys.modules["__mp_main__"] = module
        sys.argv = ["-m" if self.is_module else self.name, *self.args]
        code, attributes = self._load_module() if self.is_module else self._load_file()
        vars(module).update(attributes, __builtins__=builtins)
        exec(code, vars(module))

    def _load_file(self) -> tuple[CodeType, dict[str, Any]]:
        path = self.location
        code = compile(Path(path).read_bytes(), path, "exec", dont_inherit=True)
        loader = SourceFileLoader("__main__", path)
        return code, {"__file__": path, "__cached__": None, "__loader__": loader}

    def _load_module(self) -> tuple[CodeType, dict[str, Any]]:
        spec = _find_runnable(self.name)
        sys.argv[0] = spec.origin or self.name
        return spec.loader.get_code(spec.name), {  # type: ignore[union-attr]
            "__file__": spec.origin,
            "__cached__": spec.cached,
            "__loader__": spec.loader,
            "__package__": spec.parent,
            "__spec__": spec,
        }


def _find_runnable(name: str) -> ModuleSpec:
    spec = importlib.util.find_spec(name)
    if spec is None:
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    return spec if spec.submodule_search_locations is None else _find_runnable(f"{name}.__main__")
