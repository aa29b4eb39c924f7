"""Refuses the parts of torch.distributed that would run on torch's own connections, unchecked.

Data loaders' workers and thread ranks import this, so it avoids `collectives.adapters.torch`, whose
import registers a backend.
"""

import functools
import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NoReturn

import torch.distributed as dist

from collectives.errors import UnsupportedError
from fakehccl.adapters.children import is_unserved_child

__tracebackhide__ = True


@contextmanager
def refusing_unserved() -> Iterator[None]:
    """Refuse `init_rpc`, and any group in a process that is not one of our ranks."""
    if not dist.is_available():
        yield
        return
    c10d = vars(importlib.import_module("torch.distributed.distributed_c10d"))
    meet, create = c10d["rendezvous"], c10d["_new_process_group_helper"]
    c10d.update(rendezvous=_only_in_ranks(meet), _new_process_group_helper=_only_in_ranks(create))
    try:
        with refusing_rpc():
            yield
    finally:
        c10d.update(rendezvous=meet, _new_process_group_helper=create)


@contextmanager
def refusing_rpc() -> Iterator[None]:
    """Refuse `init_rpc`, whatever name it was imported under, before it opens its store."""
    rpc = vars(importlib.import_module("torch.distributed.rpc"))
    real = rpc.get("dist")
    rpc["dist"] = SimpleNamespace(rendezvous=_refuse_rpc, _create_store_from_options=_refuse_rpc)
    try:
        yield
    finally:
        rpc["dist"] = real


def _refuse_rpc(*args: object, **kwargs: object) -> NoReturn:
    raise UnsupportedError(
        "torch.distributed.rpc.init_rpc is not served, and would run on torch's own connections "
        "with no checks; use torch.distributed's send, recv and collectives, or run this program "
        "under torchrun"
    )


def _only_in_ranks(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        is_fake = args[3:4] == ("fake",)  # the backend: torch's own stand-in connects to nothing
        if is_unserved_child() and not is_fake:
            raise UnsupportedError(
                "init_process_group and new_group are not served in a process that the program "
                "has started itself, as with multiprocessing.Process or a pool; start the ranks "
                "with torch.multiprocessing.spawn, called in the script's own process, or with "
                "`fakehccl run -n N`. For dcp.async_save, use AsyncCheckpointerType.THREAD"
            )
        return function(*args, **kwargs)

    return guarded
