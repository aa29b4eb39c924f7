"""`torch.multiprocessing.spawn`, with emulated ranks for its processes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.multiprocessing.spawn import ProcessContext

from collectives.adapters.torch.private import Name
from fakehccl.adapters.registry import Host, Spawned

__tracebackhide__ = True


class _Ranks(ProcessContext):
    def __init__(self, spawned: Spawned) -> None:
        self._spawned = spawned

    def pids(self) -> list[int]:
        return list(self._spawned.pids)

    def join(self, timeout: float | None = None, grace_period: float | None = None) -> bool:
        return self._spawned.join(timeout)


@contextmanager
def spawning_ranks(host: Host) -> Iterator[None]:
    def start_processes(
        fn: Callable[..., object],
        args: tuple[Any, ...] = (),
        nprocs: int = 1,
        join: bool = True,
        daemon: bool = False,
        start_method: str = "spawn",
    ) -> ProcessContext | None:
        ranks = _Ranks(host.spawn(nprocs, fn, args, fork=start_method == "fork"))
        if not join:
            return ranks
        ranks.join()
        return None

    with (
        Name("torch.multiprocessing", "start_processes").replaced(start_processes),
        Name("torch.multiprocessing.spawn", "start_processes").replaced(start_processes),
    ):
        yield
