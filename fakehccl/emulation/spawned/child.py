"""A process that a test has started, and that may turn out to be a rank."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing import reduction
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from collectives._checks.waivers import waived_by_variable
from collectives._diagnostics.callsite import call_site
from collectives._diagnostics.deadlock import Failed
from collectives.registry import set_process_world
from fakehccl.adapters.registry import DEVICES_OUTSIDE_A_JOB, Host
from fakehccl.adapters.serving import serve_frameworks
from fakehccl.hccl.cluster import Cluster
from fakehccl.hccl.state import place_emulated
from fakehccl.jobs.outcome import exit_status
from fakehccl.runtime.backend import NAME
from fakehccl.runtime.engines.process.link import SocketLink
from fakehccl.runtime.engines.process.memory import SharedMemory, anonymous_file
from fakehccl.runtime.engines.process.remote import Connection, RemoteBackend, RemoteRank

__tracebackhide__ = True


class Choices(NamedTuple):
    device: str | None = None
    chip: str | None = None
    seed: int | None = None
    waived: tuple[str, ...] = ()


class Ticket:
    """Serves the frameworks in the new process: as it is unpickled, or else when it runs."""

    def __init__(self, descriptor: int, choices: Choices) -> None:
        self._descriptor, self._choices = descriptor, choices
        self._host: SpawnedHost | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (reduction.DupFd(self._descriptor), self._choices)

    def host(self) -> SpawnedHost:
        self._host = self._host or SpawnedHost(
            SocketLink.over(os.dup(self._descriptor)), self._choices
        )
        return self._host


def _arrive(descriptor: Any, choices: Choices) -> Ticket:
    ticket = Ticket(descriptor.detach(), choices)
    ticket.host()
    return ticket


class Run(NamedTuple):
    """Stands in for the process's `run`."""

    process: BaseProcess
    ticket: Ticket
    own: Callable[[], object] | None

    def __call__(self) -> None:
        host = self.ticket.host()
        try:
            self.own() if self.own else type(self.process).run(self.process)
        except SystemExit as exit:
            if exit_status(exit):
                host.fail("exiting", exit.__context__ or exit)
            else:
                host.leave()
            raise
        except BaseException as error:
            host.fail("exiting", error)
            raise
        host.leave()


class SpawnedHost(Host):
    def __init__(self, hub: SocketLink, choices: Choices) -> None:
        super().__init__(NAME, choices.device)
        self.device_count = DEVICES_OUTSIDE_A_JOB  # as the test saw it
        self._hub, self._choices = hub, choices
        self._remote: RemoteRank | None = None
        self._world = ExitStack()
        atexit.register(serve_frameworks(self).close)

    def meet(self, job: str, rank: int, size: int, timeout: float | None) -> None:
        """Each initialisation makes a new world, as an error may have broken the last."""
        if not 0 <= rank < size:
            raise ValueError(
                f"this process is rank {rank} of {size}, which cannot be; pass rank= and "
                "world_size=, or set RANK and WORLD_SIZE"
            )
        _, chip, seed, waived = self._choices
        cluster = Cluster.describe(size, None, chip, [*waived, *waived_by_variable()])
        self.leave()
        (link, theirs), memory = SocketLink.pair(), anonymous_file()
        self._hub.send((job, size, seed, rank, os.getpid(), timeout, call_site()), [theirs, memory])
        os.close(theirs)
        self._world.callback(link.close)
        self._world.callback((shared := SharedMemory(memory)).close)
        if (refusal := self._hub.read_one()) is not None:
            raise refusal
        connection = Connection(link)
        self._remote = RemoteRank(
            connection,
            shared,
            rank,
            is_shuffled=seed is not None,
            report=lambda error: self.fail("failed", error),
        )
        backend = RemoteBackend(self._remote, 0, rank, tuple(range(size)))
        self._world.enter_context(set_process_world(place_emulated(backend, cluster)))
        connection.ask("begin")

    def leave(self) -> None:
        if (remote := self._remote) is not None:
            if remote.error is not None:
                raise remote.error  # of a thread, which the program may never have read
            for callback in self.at_end:
                callback()
            remote.ask("check_for_leaks")
            remote.has_ended, self._remote = True, None
            remote.connection.tell("done")
        self._world.close()

    def fail(self, kind: str, error: BaseException) -> None:
        if self._remote is not None:
            self._remote.connection.tell(kind, Failed.of(self._remote.index, error))
