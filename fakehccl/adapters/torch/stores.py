"""Lets a program's own `TCPStore` or `FileStore` order its ranks, for the check on files."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from collectives.adapters.torch.private import Name
from fakehccl.races import reporters

__tracebackhide__ = True

_WRITES = ("set", "add", "append", "compare_set", "multi_set")
_READS = ("get", "wait", "check", "add", "compare_set", "multi_get")


@contextmanager
def ordering_by_stores() -> Iterator[None]:
    with ExitStack() as stack:
        for kind in ("TCPStore", "FileStore", "PrefixStore"):
            for method in {*_WRITES, *_READS}:
                name = Name("torch.distributed", f"{kind}.{method}")
                stack.enter_context(name.replaced(_reporting(method, name.get())))
        yield


def _reporting(method: str, real: Callable[..., Any]) -> Callable[..., Any]:
    def call(store: object, /, *args: Any, **options: Any) -> Any:
        if (report := reporters.current()) is None:
            return real(store, *args, **options)
        given = args[0] if args else options.get("key", options.get("keys", ()))
        keys = [given] if isinstance(given, str) else list(given)
        for key in keys if method in _WRITES else ():
            report("signal", ("store", key))
        result = real(store, *args, **options)
        for key in keys if method in _READS and result is not False else ():
            report("observe", ("store", key))
        return result

    return call
