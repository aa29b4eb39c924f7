"""The engine that a function gets if nobody names one."""

import ast
import functools
import inspect
import linecache
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from fakehccl.adapters.registry import ADAPTERS

_DISTRIBUTED = tuple(f"{name}." for adapter in ADAPTERS for name in adapter.distributed)
_DISTRIBUTED += ("mpi4py.",)


def default_engine(function: object) -> str:
    """Processes if its own module has imported an adapter or a framework's distributed package."""
    found = _definition(function)
    if found is None:
        return "thread"
    names = [*_imports_in_source(found.__code__), *_imported_values(found.__globals__)]
    return "process" if any(f"{name}.".startswith(_DISTRIBUTED) for name in names) else "thread"


def module_of(function: object) -> str | None:
    found = _definition(function)
    return None if found is None else found.__globals__.get("__name__")


def _definition(function: Any) -> FunctionType | None:
    """The plain function inside decorators, partials, methods and callable objects."""
    for _ in range(20):
        if isinstance(function, FunctionType) and not hasattr(function, "__wrapped__"):
            return function
        inner = getattr(getattr(function, "hypothesis", None), "inner_test", None)
        if isinstance(function, functools.partial):
            function = function.func
        elif inspect.ismethod(function):
            function = function.__func__
        else:
            function = inner or getattr(function, "__wrapped__", type(function).__call__)
    return None


def _imported_values(names: dict[str, Any]) -> Iterator[str]:
    """For code with no source, as at a prompt."""
    for value in list(names.values()):
        if issubclass(type(value), ModuleType):
            yield object.__getattribute__(value, "__dict__").get("__name__", "")
        elif type(value) is FunctionType:
            yield value.__module__ or ""


def _imports_in_source(code: CodeType) -> list[str]:
    """Those outside any function, and those inside this one. `import a.b` leaves no global."""
    outer, inner = _read_imports(code.co_filename)
    return [*outer, *inner.get(code.co_name, ())]


@functools.lru_cache(maxsize=256)
def _read_imports(path: str) -> tuple[list[str], dict[str, list[str]]]:
    source = "".join(linecache.getlines(path))
    outer: list[str] = []
    inner: dict[str, list[str]] = {}
    if "mpi4py" not in source and not any(adapter.package in source for adapter in ADAPTERS):
        return outer, inner
    try:
        nodes: list[tuple[ast.AST, list[list[str]]]] = [(ast.parse(source), [])]
    except SyntaxError:  # a notebook's cell, or a file that has changed since
        return outer, inner
    while nodes:
        node, scopes = nodes.pop()
        if isinstance(node, ast.FunctionDef):
            scopes = [*scopes, inner.setdefault(node.name, [])]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for scope in scopes or [outer]:
                scope += (package + alias.name for alias in node.names)
        if not (isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test)):
            nodes += ((child, scopes) for child in ast.iter_child_nodes(node))
    return outer, inner
