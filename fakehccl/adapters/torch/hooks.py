"""What the PyTorch adapter does at each point in a rank's life."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.distributed as dist

from fakehccl.adapters.registry import Hooks, Host
from fakehccl.adapters.torch.settings import TorchSettings

__tracebackhide__ = True


class _Generator:
    _origin: int | None = None

    def get_state(self) -> object:
        return torch.default_generator.get_state()

    def set_state(self, state: Any) -> None:
        torch.default_generator.set_state(state)

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def note_origin(self) -> None:
        self._origin = self._origin or torch.initial_seed()

    def is_unseeded(self) -> bool:
        return torch.initial_seed() == self._origin


class _TorchHooks(Hooks):
    generator = _Generator()

    def serve(self, host: Host) -> AbstractContextManager[object]:
        from fakehccl.adapters.torch.session import serve

        return serve(host)

    @contextmanager
    def refuse_threads(self) -> Iterator[None]:
        if not dist.is_available():
            yield
            return
        # Every way to make a group goes through one of these, whatever name it was imported under.
        c10d = importlib.import_module("torch.distributed.distributed_c10d")
        originals = {name: vars(c10d)[name] for name in ("rendezvous", "_process_group_name")}
        vars(c10d).update({name: _needing_a_process(found) for name, found in originals.items()})
        try:
            yield
        finally:
            vars(c10d).update(originals)

    def survives_fork(self) -> bool:
        # With a device, autograd has threads of its own, and refuses to run in a fork.
        return not (torch.accelerator.is_available() or dist.is_initialized())

    def carry_settings(self) -> Callable[[], object]:
        return TorchSettings().apply


def require_own_process() -> None:
    from collectives.errors import UnsupportedError  # the pytest plugin must not load these
    from fakehccl.runtime.world import World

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


HOOKS = _TorchHooks()
