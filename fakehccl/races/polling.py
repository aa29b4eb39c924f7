"""Tells a loop that waits for a file from a read that takes the file for granted.

If the writer happens to run first, both succeed at the first try and make the same system calls.
Only the source shows that one of them would have tried again.
"""

import ast
import functools
import linecache
from collections.abc import Iterable, Iterator

from collectives._diagnostics.callsite import Site

_LOOPS = (ast.While, ast.For, ast.AsyncFor)


def is_polling(stack: Iterable[Site]) -> bool:
    return any(line in lines for file, line in stack for lines in _polling_lines(file))


@functools.lru_cache(maxsize=256)
def _polling_lines(file: str) -> list[range]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # the file has changed since it was imported
        return []
    found = (part for node in ast.walk(tree) for part in _repeated_parts(node))
    return [range(part.lineno, (part.end_lineno or part.lineno) + 1) for part in found]


def _repeated_parts(node: ast.AST) -> Iterator[ast.stmt | ast.expr]:
    """The test of a `while`, and a loop that sleeps or that a `try` or an `if` ends."""
    if not isinstance(node, _LOOPS):
        return
    if isinstance(node, ast.While):
        yield node.test
    inner = list(_own_nodes(node))
    if any(isinstance(n, ast.Call) and ast.unparse(n.func).endswith("sleep") for n in inner):
        yield node
    elif isinstance(node, ast.While):
        for choice in inner:
            if isinstance(choice, ast.Try | ast.If) and _leaves_loop(choice):
                yield choice.test if isinstance(choice, ast.If) else choice


def _leaves_loop(node: ast.AST) -> bool:
    return any(isinstance(inner, ast.Break | ast.Return) for inner in _own_nodes(node))


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Those inside `node`, but not inside a further loop."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, _LOOPS):
            yield child
            yield from _own_nodes(child)
