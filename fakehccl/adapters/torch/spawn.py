"""`torch.multiprocessing.spawn`, with emulated ranks for its processes."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch.multiprocessing.spawn import ProcessContext

from collectives.adapters.torch.private import Name
from fakehccl.adapters.registry import Host, Spawned

__tracebackhide__ = True


class _RankProcess:
    """What callers such as Lightning use of a `multiprocessing.Process`."""

    def __init__(self, pid: int, spawned: Spawned) -> None:
        self.pid, self._spawned = pid, spawned

    def is_alive(self) -> bool:
        # The launcher is not asked, since a signal's handler may call this during `join`.
        try:
            os.kill(self.pid, 0)
        except ProcessLookupError:
            return False
        return True

    def join(self, timeout: float | None = None) -> None:
        """The ranks end together."""
        self._spawned.join(timeout)

    @property
    def exitcode(self) -> int | None:
        """A rank that fails ends the script, so no other status is seen."""
        return 0 if self._spawned.join(0) else None

    def terminate(self) -> None:
        self._send(signal.SIGTERM)

    def kill(self) -> None:
        self._send(signal.SIGKILL)

    def _send(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.pid, number)


class _Ranks(ProcessContext):
    def __init__(self, spawned: Spawned) -> None:
        self._spawned = spawned
        self.processes = [_RankProcess(pid, spawned) for pid in spawned.pids]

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
