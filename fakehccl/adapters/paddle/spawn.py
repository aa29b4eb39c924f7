"""`paddle.distributed.spawn`, with emulated ranks for its processes."""

from __future__ import annotations

import importlib
import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.queues import SimpleQueue
from typing import Any

import paddle.distributed as dist

from fakehccl.adapters.paddle.patching import Patch, refusal
from fakehccl.adapters.registry import Host, Spawned

__tracebackhide__ = True

_module = importlib.import_module("paddle.distributed.spawn")  # the function hides it


class _Context:
    def __init__(self, spawned: Spawned, return_queues: list[SimpleQueue[Any]]) -> None:
        self.return_queues = return_queues
        self._spawned = spawned

    def join(self, timeout: float | None = None) -> bool:
        return self._spawned.join(timeout)


def patches(host: Host) -> Iterator[Patch]:
    def spawn(
        func: Callable[..., object],
        args: Iterable[Any] = (),
        nprocs: int = -1,
        join: bool = True,
        daemon: bool = False,
        **options: Any,
    ) -> _Context:
        _module._options_valid_check(options)
        devices = options.get("gpus") or options.get("xpus")
        if nprocs == -1 and not devices:
            raise ValueError(
                "spawn would start a rank for each device, and this machine has none; pass nprocs"
            )
        size = len(str(devices).split(",")) if nprocs == -1 else nprocs
        method = options.get("start_method") or "spawn"
        queues = [multiprocessing.get_context(method).SimpleQueue() for _ in range(size)]
        call = (func, tuple(args), queues, options.get("backend"))
        context = _Context(host.spawn(size, _run, call, fork=method == "fork"), queues)
        if join:
            context.join()
        return context

    yield Patch(dist, "spawn", spawn)
    yield Patch(_module, "spawn", spawn)
    # For a test whose module took the name before the rank began.
    early = refusal("spawn inside a rank", "call the function that its ranks would run")
    yield Patch(_module, "_get_subprocess_env_list", early)


def _run(
    rank: int,
    function: Callable[..., object],
    args: tuple[Any, ...],
    queues: Sequence[SimpleQueue[Any]],
    backend: str | None,
) -> None:
    if backend is not None:
        os.environ["PADDLE_DISTRI_BACKEND"] = backend
    queues[rank].put(function(*args))
