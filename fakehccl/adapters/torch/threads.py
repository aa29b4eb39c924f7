"""Keeps torch.distributed off ranks that share a process."""

import functools
import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from collectives.errors import UnsupportedError
from fakehccl.adapters.torch.refusals import refusing_rpc
from fakehccl.runtime.world import World

__tracebackhide__ = True


@contextmanager
def refusing_groups() -> Iterator[None]:
    if not dist.is_available():
        yield
        return
    # Every way to make a group goes through one of these, whatever name it was imported under.
    c10d = importlib.import_module("torch.distributed.distributed_c10d")
    originals = {name: vars(c10d)[name] for name in ("rendezvous", "_process_group_name")}
    vars(c10d).update({name: _needing_a_process(found) for name, found in originals.items()})
    try:
        with refusing_rpc():
            yield
    finally:
        vars(c10d).update(originals)


def require_own_process() -> None:
    if World.active:
        raise UnsupportedError(
            "torch.distributed keeps a rank's state in its process, which these ranks share; "
            'pass engine="process", or import torch.distributed at the top of the module'
        )


def _needing_a_process(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        require_own_process()  # a process rank that a thread rank has started passes
        return function(*args, **kwargs)

    return guarded
