"""One rank's MPI state, and its requests to the service.

`MPI.COMM_WORLD` is one object for all the ranks of a process, so whatever differs between ranks is
looked up here at each call.
"""

from __future__ import annotations

import copy
import itertools
import os
import threading
import traceback
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from collectives import init
from collectives._calls import access
from collectives._checks.waivers import how_to_waive
from collectives._diagnostics.callsite import Site, format_site
from collectives.errors import BufferModifiedError, MismatchError, UnsupportedError
from collectives.registry import AmbientWorld, current_world
from fakehccl.adapters.mpi4py import errors, settings, tracing
from fakehccl.adapters.mpi4py.constants import THREAD_SERIALIZED, error_classes
from fakehccl.hccl import state
from fakehccl.runtime.backend import FakeBackend
from fakehccl.runtime.mpi.protocol import Collective, Label, Outcome, Part, Request, Send

__tracebackhide__ = True

# A call's buffers are compared with those of this many requests. Snapshots cover older ones.
_MOST_COMPARED = 64


class Buffer(Protocol):
    """Memory that a call reads or writes."""

    def read(self) -> bytes: ...

    def write(self, data: bytes) -> None: ...

    def poison(self) -> None: ...

    def part(self) -> Part: ...

    def overlaps(self, other: Any) -> bool: ...


class Transfer:
    """One send, receive, probe or collective, from its arguments to its result."""

    def __init__(
        self,
        request: Request | None,
        finish: Callable[[Outcome], Any] | None = None,
        reads: Sequence[Buffer] = (),
        writes: Sequence[Buffer] = (),
        trace: tracing.Details | None = None,
    ) -> None:
        """With no `request` the peer is PROC_NULL, and there is nothing to wait for."""
        self.request, self.finish = request, finish
        self.reads, self.writes, self.trace = reads, writes, trace
        self.number = 0
        self.outcome: Outcome | None = None if request else Outcome()
        self.value: Any = None
        self.peers: tuple[int, ...] = ()
        self.snapshots: list[bytes] | None = None
        self.overwritten: list[bytes] = []
        """What `writes` held before they were poisoned."""
        self.before_start: Callable[[Any], Request] | None = None
        """Completes the request with what is known only when it starts."""
        self.event: Any = None

    def repeat(self, site: Site) -> Transfer:
        """For a persistent request: the same call, with what its buffers hold now."""
        again, request = copy.copy(self), self.request
        if isinstance(request, Send):
            request = request._replace(part=self.reads[0].part())
        elif isinstance(request, Collective):
            parts = zip(request.parts, self.reads, strict=True)
            request = request._replace(parts={edge: buffer.part() for edge, buffer in parts})
        again.request = request and request._replace(label=(*request.label[:2], site))
        return again

    def watch_buffers(self) -> None:
        """A read cannot be detected, so fill the outputs with values that show in any result."""
        self.overwritten = [buffer.read() for buffer in self.writes]
        for buffer in self.writes:
            buffer.poison()
        self.snapshots = self._contents()

    def release_buffers(self) -> bool:
        """Remove the poison, since a message may be short. True if the program changed a buffer."""
        has_changed = self.snapshots is not None and self._contents() != self.snapshots
        for buffer, data in zip(self.writes, self.overwritten, strict=False):
            buffer.write(data)
        self.snapshots, self.overwritten = None, []
        return has_changed

    def _contents(self) -> list[bytes]:
        return [buffer.read() for buffer in (*self.reads, *self.writes)]

    @property
    def source(self) -> int | None:
        """Of a complete receive: the sender's rank in the communicator."""
        sender = None if self.outcome is None else self.outcome.source
        return None if sender is None else self.peers.index(sender)


class Session:
    def __init__(self, world: AmbientWorld) -> None:
        comm = init()
        backend: Any = access.open_backend(comm, "mpi4py")
        if not hasattr(backend, "ask_mpi") or access.is_dry(comm):
            raise UnsupportedError(
                f"the stand-in for mpi4py.MPI needs emulated ranks, and this is not one: it runs "
                f"on {world.name!r}, or in a dry run"
            )
        self.ask: Callable[..., Any] = backend.ask_mpi
        self.fail: Callable[[BaseException], None] | None = backend.fail
        """None where a failure ends a test, and not the rank."""
        self.rank: int = backend.rank
        self.members: tuple[int, ...] = backend.world_ranks
        cluster = state.current().cluster
        self.waived = cluster.waived
        self.server: int = (
            cluster.table.local_ranks(self.rank)[0] if cluster.given_table or cluster.chip else 0
        )
        """The first rank on this one's server."""
        self.tracers = tracing.tracers_among(world.watchers)
        self.numbers = itertools.count(1)
        self.comms: dict[Hashable, Any] = {}
        """The states of COMM_WORLD and COMM_SELF, and of what `to_mpi4py` has given."""
        self.outer_world: AmbientWorld | None = None
        """The world that COMM_WORLD stands for, while a test has another for `init()`."""
        self.attached: Any = None
        self.freed: dict[int, Transfer] = {}
        self.is_initialized = settings.initializes()
        self.is_finalized = False
        self.thread_level = settings.thread_level()
        self.main_thread = (
            threading.current_thread()
            if isinstance(backend, FakeBackend)
            else threading.main_thread()
        )
        self.in_flight: dict[Transfer, None] = {}
        if "requests" in self.waived:
            self.ask("allow_leaks")

    def is_on_main_thread(self) -> bool:
        return threading.current_thread() is self.main_thread

    def run(self, *transfers: Transfer) -> Transfer:
        """Make a blocking call. The last transfer has its result."""
        if requests := self._begin(transfers, is_blocking=True):
            self._wait(requests[-1][1].label, requests, transfers, "all", False)
        return transfers[-1]

    def poll(self, probe: Transfer) -> bool:
        if requests := self._begin([probe], is_blocking=True):
            self._wait(requests[0][1].label, requests, [probe], "all", True)
        return probe.outcome is not None

    def start(self, transfers: Sequence[Transfer]) -> None:
        if requests := self._begin(transfers, is_blocking=False):
            self.ask("start", requests)
        for transfer in transfers if "buffers" not in self.waived else ():
            if transfer.writes or (transfer.reads and "requests" not in self.waived):
                transfer.watch_buffers()
                self.in_flight[transfer] = None

    def wait(self, label: Label, transfers: Sequence[Transfer], until: str, is_poll: bool) -> None:
        if pending := [transfer for transfer in transfers if transfer.outcome is None]:
            self._wait(label, [], pending, until, is_poll)

    def free(self, transfer: Transfer) -> None:
        """Nobody will wait for it. What it receives is delivered during some later call."""
        self.in_flight.pop(transfer, None)
        transfer.release_buffers()
        if transfer.outcome is None:
            self.ask("free", transfer.number, bool(transfer.writes))
            if transfer.writes:
                self.freed[transfer.number] = transfer
            elif transfer.event is not None:
                tracing.end(transfer.event, Outcome())

    def _begin(
        self, transfers: Sequence[Transfer], *, is_blocking: bool
    ) -> list[tuple[int, Request]]:
        if self.is_finalized or not self.is_initialized:
            when = "after MPI.Finalize()" if self.is_finalized else "before MPI.Init()"
            errors.fail("ERR_OTHER", f"rank {self.rank} communicates {when}")
        if self.thread_level < THREAD_SERIALIZED and not self.is_on_main_thread():
            errors.fail(
                "ERR_OTHER",
                f"rank {self.rank} communicates on a second thread, which its thread level does "
                "not allow. Ask for 'serialized' or 'multiple' in mpi4py.rc or MPI.Init_thread",
            )
        requests = []
        for transfer in transfers:
            if transfer.request is not None:
                if transfer.before_start is not None:
                    transfer.request = transfer.before_start(transfer.request)
                for earlier in list(self.in_flight)[-_MOST_COMPARED:]:
                    self._check_overlap(earlier, transfer)
                transfer.number = next(self.numbers)
                requests.append((transfer.number, transfer.request))
                if self.tracers and transfer.trace is not None:
                    is_alone = is_blocking and len(transfers) == 1
                    transfer.event = tracing.begin(
                        self.tracers, transfer.request, transfer.trace, is_alone
                    )
        return requests

    def _wait(
        self,
        label: Label,
        requests: list[tuple[int, Request]],
        transfers: Sequence[Transfer],
        until: str,
        is_poll: bool,
    ) -> None:
        awaited = {each.number: each for each in transfers if each.outcome is None}
        try:
            outcomes = self.ask("wait", label, requests, list(awaited), until, is_poll)
        except BaseException as error:
            for transfer in awaited.values():
                self.in_flight.pop(transfer, None)
                transfer.release_buffers()
                transfer.outcome = Outcome(fault=("ERR_OTHER", str(error)))
                if transfer.event is not None:
                    transfer.event.end(failed=True)
            raise
        if self.freed:
            for number, outcome in self.ask("collect", list(self.freed)).items():
                self._complete(self.freed.pop(number), outcome)
        first_error = None
        for number, outcome in outcomes.items():
            try:
                self._complete(awaited[number], outcome)
            except Exception as error:
                first_error = error if first_error is None else first_error
        if first_error is not None:
            raise first_error

    def _complete(self, transfer: Transfer, outcome: Outcome) -> None:
        assert transfer.request is not None
        transfer.outcome = outcome
        self.in_flight.pop(transfer, None)
        has_changed = transfer.release_buffers()
        if transfer.event is not None:
            tracing.end(transfer.event, outcome)
        if outcome.fault is not None:
            name, text = outcome.fault
            if name == "ERR_NOT_SAME":
                raise MismatchError(text)
            raise errors.MessageMismatchError(error_classes[name], text)
        if has_changed:
            _, text, site = transfer.request.label
            raise BufferModifiedError(
                f"rank {self.rank} changed a buffer of {text}, begun at {format_site(site)}, "
                "while it was in flight. Leave the buffer alone until Wait has returned.\n"
                f"{how_to_waive('buffers')}"
            )
        if transfer.finish is not None and not outcome.is_cancelled:
            transfer.value = transfer.finish(outcome)

    def _check_overlap(self, earlier: Transfer, later: Transfer) -> None:
        pairs = [(a, b) for a in earlier.writes for b in (*later.reads, *later.writes)]
        pairs += [(a, b) for a in earlier.reads for b in later.writes]
        if any(a.overlaps(b) for a, b in pairs):
            assert earlier.request is not None
            assert later.request is not None
            first, second = earlier.request.label, later.request.label
            raise BufferModifiedError(
                f"rank {self.rank} gave {second[1]} at {format_site(second[2])} a buffer that is "
                f"in flight in {first[1]}, begun at {format_site(first[2])}. Wait for that "
                "request first, or use another buffer"
            )


_sessions: WeakKeyDictionary[object, Session] = WeakKeyDictionary()
"""By the factory of the rank's world, which all of the rank's threads have, and no other rank."""

stale_ranks: list[Site] = []
"""The lines that asked the real MPI for a rank or a size before these ranks began."""


def _stale_rank() -> Site | None:
    """Another test module's mistake is no concern of this test's."""
    frames = traceback.walk_stack(None) if stale_ranks else ()
    running = {frame.f_code.co_filename for frame, _ in frames}
    for file, line in stale_ranks:
        if file in running or not os.path.basename(file).startswith("test_"):
            return file, line
    return None


def share(owner: Session, world: AmbientWorld) -> None:
    """Let a rank keep its MPI state in a further world."""
    _sessions[world.factory] = owner


def current() -> Session:
    world = current_world()
    if world is None:
        raise UnsupportedError(
            "the stand-in for mpi4py.MPI was used outside an emulated rank, or from another thread "
            "of a rank that is not a process. Make the call in the rank, or run the whole program "
            "with `fakehccl run -n N` or `pytest --emulate-mpi N`"
        )
    session = _sessions.get(world.factory)
    if session is None:
        if stale := _stale_rank():
            raise UnsupportedError(
                f"{format_site(stale)} read MPI's rank or size as it was imported, before "
                "these ranks began, and got a world of one. Read it inside a function, or run the "
                "whole program with `fakehccl run -n N` or `pytest --emulate-mpi N`"
            )
        session = _sessions[world.factory] = Session(world)
    return session
