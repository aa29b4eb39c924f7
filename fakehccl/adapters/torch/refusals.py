"""Refuses the parts of torch.distributed that would run on torch's own connections, unchecked.

Data loaders' workers and thread ranks import this, so it avoids `collectives.adapters.torch`, whose
import registers a backend.
"""

import functools
import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any, NoReturn

import torch.distributed as dist

from collectives.errors import UnsupportedError
from fakehccl.adapters.children import is_unserved_child

__tracebackhide__ = True


def refusing_unserved() -> AbstractContextManager[None]:
    """Refuse `init_rpc`, and any group in a process that is not one of our ranks."""
    return guarding_groups(("rendezvous", "_new_process_group_helper"), _require_rank)


@contextmanager
def guarding_groups(names: tuple[str, ...], check: Callable[..., None]) -> Iterator[None]:
    """Refuse `init_rpc`, and give `check` the positional arguments of these functions of c10d.

    Torch looks all of them up at each call, so it does not matter how the program has imported
    `init_process_group` or `init_rpc`.
    """
    if not dist.is_available():
        yield
        return
    c10d = vars(importlib.import_module("torch.distributed.distributed_c10d"))
    rpc = vars(importlib.import_module("torch.distributed.rpc"))
    originals, rpc_dist = {name: c10d[name] for name in names}, rpc.get("dist")
    c10d.update({name: _checked(function, check) for name, function in originals.items()})
    rpc["dist"] = SimpleNamespace(rendezvous=_refuse_rpc, _create_store_from_options=_refuse_rpc)
    try:
        yield
    finally:
        rpc["dist"] = rpc_dist
        c10d.update(originals)


def _checked(function: Callable[..., Any], check: Callable[..., None]) -> Callable[..., Any]:
    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        check(*args)
        return function(*args, **kwargs)

    return checked


def _refuse_rpc(*args: object, **kwargs: object) -> NoReturn:
    raise UnsupportedError(
        "torch.distributed.rpc.init_rpc is not served, and would run on torch's own connections "
        "with no checks; use torch.distributed's send, recv and collectives, or run this program "
        "under torchrun"
    )


def _require_rank(*args: object) -> None:
    is_fake = args[3:4] == ("fake",)  # the backend: torch's own stand-in connects to nothing
    if is_unserved_child() and not is_fake:
        raise UnsupportedError(
            "init_process_group and new_group are not served in a process that the program "
            "has started itself, as with multiprocessing.Process or a pool; start the ranks "
            "with torch.multiprocessing.spawn, called in the script's own process, or with "
            "`fakehccl run -n N`. For dcp.async_save, use AsyncCheckpointerType.THREAD"
        )
