"""A set of MPI processes that make calls together, hear of each other's errors and end together."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from mpi4py import MPI

from collectives._diagnostics.callsite import call_site, format_site
from collectives._diagnostics.deadlock import Failed, Returned, error_for, leak_error
from collectives.call import Call
from collectives.errors import DeadlockError, LeakError, UnsupportedError
from collectives.mpi.algorithms import COLLECTIVE_TAG
from collectives.mpi.channel import WORLD, MpiChannel
from collectives.mpi.lanes import POLLS_BEFORE_YIELDING, QUICK_POLLS, LaneCall, advance_all, pause
from collectives.mpi.monitor import messages
from collectives.mpi.monitor.mailbox import Mailbox
from collectives.mpi.monitor.watchdog import Watchdog

__tracebackhide__ = True

# Released groups are remembered for a while: their counts show that a late report is no deadlock.
_MOST_RETIRED = 128
_CREATE_GROUP_TAG = 1

live_jobs: list[RankJob] = []


class RankJob:
    """Every process of `parent` makes one. `world_ranks` are their names in calls and errors."""

    def __init__(
        self, parent: MPI.Intracomm, world_ranks: tuple[int, ...], timeout: float | None
    ) -> None:
        if (MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 0) < COLLECTIVE_TAG:
            raise UnsupportedError(f"this MPI has no tags up to {COLLECTIVE_TAG}; use another")
        self.world_ranks = world_ranks
        self.rank = world_ranks[parent.Get_rank()]
        self.thread = threading.get_ident()
        self.deadlocks = 0
        self.last_call: Call | None = None
        self.polling_since: float | None = None
        """The first poll since the last call. A rank that polls between calls is not waiting."""
        self.unwaited: dict[LaneCall, None] = {}
        self.channels: dict[bytes, MpiChannel] = {}
        self.released: list[MpiChannel] = []
        self.watchdog = Watchdog(self)
        self._retired: deque[MpiChannel] = deque()
        self._lost: dict[int, messages.Lost] = {}
        self._early: dict[bytes, list[tuple[int, Any]]] = {}
        self._deferred: list[tuple[int, Any]] = []
        self._closing: Iterator[None] | None = None
        self._is_silent = False
        self._mailbox = Mailbox(self._duplicate(parent, timeout), world_ranks)
        self.world = self.open_channel(WORLD, world_ranks)
        self.world.comm, self.world.twin = self._duplicate(parent, timeout), parent
        self.name = self._agree_on_name()
        live_jobs.append(self)

    def _agree_on_name(self) -> str:
        name = bytearray(os.urandom(8))
        serve_until(self._mailbox.comm.Ibcast(name, 0).Test)  # all have just made the duplicates
        return name.hex()

    def _duplicate(self, parent: MPI.Intracomm, timeout: float | None) -> MPI.Intracomm:
        comm, request = parent.Idup()
        if not serve_until(request.Test, timeout):
            raise DeadlockError(
                f"rank {self.rank} has waited past the timeout of {timeout:g} s at "
                f"{format_site(call_site())}; every rank must call init() or from_mpi4py()"
            )
        return comm

    def open_channel(self, name: bytes, world_ranks: tuple[int, ...]) -> MpiChannel:
        channel = self.channels[name] = MpiChannel(self, name, world_ranks)
        for sender, note in self._early.pop(name, ()):
            self._hear_of_channel(sender, note)
        for peer in self._lost.keys() & set(world_ranks):
            channel.lose(peer, self._lost[peer].failure, {})
        return channel

    def wait_for(self, operation: LaneCall) -> None:
        self.require_own_thread()
        self.unwaited.pop(operation, None)
        for poll in range(QUICK_POLLS):
            if operation.is_done:
                break
            if poll >= POLLS_BEFORE_YIELDING:
                os.sched_yield()
            advance_all()
        else:
            self._wait_patiently(operation)
        if operation.reason is not None:
            operation.channel.leave(operation.reason)
            raise self.error_for(operation.reason, operation.call)

    def _wait_patiently(self, operation: LaneCall) -> None:
        started = time.monotonic()
        try:
            while not operation.is_done:
                waited = time.monotonic() - started
                self.watchdog.watch(operation, waited, is_blocked=True)
                pause(waited, is_moving_data=operation.is_matched)
                serve_all()
        finally:
            self.watchdog.rest()

    def poll(self, operation: LaneCall) -> bool:
        self.require_own_thread()
        if operation.is_done:  # to rest now would put off the timeout of a call polled beside it
            return True
        serve_all()
        if not operation.is_done:
            now = time.monotonic()
            operation.first_polled = operation.first_polled or now
            self.polling_since = self.polling_since or now
            waited = now - max(operation.first_polled, self.polling_since)
            self.watchdog.watch(operation, waited, is_blocked=False)
            pause(0)
        if operation.is_done:
            self.watchdog.rest()
        return operation.is_done

    def error_for(self, reason: Any, call: Call) -> Exception:
        lost = {note.failure.rank for note in self._lost.values()}
        return error_for(reason, self.rank, call, lost, lost.union(self._lost))

    def require_own_thread(self) -> None:
        if threading.get_ident() != self.thread:
            raise UnsupportedError(
                f"a thread other than that of rank {self.rank} used its communicator. The order "
                "of such calls could differ between ranks: make every call from the thread that "
                "called init()"
            )

    def tell(self, note: object, *ranks: int) -> None:
        if not self._is_silent:
            self._mailbox.send((self.deadlocks, note), *ranks)

    def has_been_heard(self) -> bool:
        """Whether every note of this rank has been taken."""
        return self._mailbox.is_flushed()

    def serve(self) -> None:
        """Act on the notes that have come."""
        pending, self._deferred = self._deferred + self._mailbox.collect(), []
        for sender, (deadlocks, note) in pending:
            if deadlocks > self.deadlocks:  # it has overtaken the verdict that led to it
                self._deferred.append((sender, (deadlocks, note)))
            elif isinstance(note, messages.Lost):
                self._lost[sender] = note
                for name, channel in self.channels.items():
                    if sender in channel.world_ranks:
                        channel.lose(sender, note.failure, note.settled.get(name, {}))
            elif hasattr(note, "channel"):
                self._hear_of_channel(sender, note)
            else:
                self.watchdog.hear(sender, deadlocks, note)
        if self._closing is not None:
            next(self._closing, None)

    def _hear_of_channel(self, sender: int, note: Any) -> None:
        channel = self.channels.get(note.channel)
        if channel is None:  # this rank has yet to ask for that group
            self._early.setdefault(note.channel, []).append((sender, note))
        elif isinstance(note, messages.Left):
            channel.lose(sender, note.reason, note.settled)
        elif isinstance(note, messages.Refused):
            channel.hear_refusal(sender, note.turn, note.call)
        elif isinstance(note, messages.Arrived):
            channel.arrivals.add(sender)
        else:
            self.connect(channel)

    def connect(self, channel: MpiChannel) -> None:
        """Have MPI make a group. This blocks, so every member must be known to be coming."""
        everybody = self._mailbox.comm.Get_group()
        members = everybody.Incl([self._mailbox.addresses[rank] for rank in channel.world_ranks])
        try:
            comm = self._mailbox.comm.Create_group(members, _CREATE_GROUP_TAG)
            channel.comm, channel.twin = comm, comm.Dup()
        except MPI.Exception as error:
            raise UnsupportedError(
                f"MPI could not make another group, with {len(self.channels):,} open on rank "
                f"{self.rank}; close() the groups that are no longer needed"
            ) from error
        finally:
            members.Free()
            everybody.Free()

    def sweep(self) -> None:
        """Retire the groups whose handles are gone. A job with none left is over."""
        released, self.released = self.released, []
        for channel in released:
            (self._retired if channel.is_idle else self.released).append(channel)
        while len(self._retired) > _MOST_RETIRED:
            if (channel := self._retired.popleft()) is not self.world:
                self.channels.pop(channel.name).free()
        if not self.unwaited and all(channel.is_released for channel in self.channels.values()):
            self.end(None)

    def find_leak(self) -> LeakError | None:
        leaked = [op.call for op in self.unwaited if op.channel.reason is None]
        return leak_error(self.rank, leaked) if leaked else None

    def end(self, error: BaseException | None) -> None:
        """This rank has returned or failed. The job lives on until every rank has said so."""
        if self._closing is not None:
            return
        if error is None:
            self.watchdog.end(Returned(self.last_call))
        else:
            failure = Failed.of(self.rank, error)
            settled = {name: channel.abandon(failure) for name, channel in self.channels.items()}
            self.tell(messages.Lost(failure, settled), *self.world.others)
            self.watchdog.end(failure)
        self._closing = self._close()

    def _close(self) -> Iterator[None]:
        control = self._mailbox.comm
        all_have_ended = control.Ibarrier()
        while not all_have_ended.Test():
            yield
        for channel in self.channels.values():
            if not channel.is_idle:  # a refusal that the others never met
                channel.leave(DeadlockError("the job has ended"))
                channel.collectives.fail_from(0, DeadlockError("the job has ended"))
        self._is_silent = True
        while not self._mailbox.is_flushed():
            yield
        all_are_flushed = control.Ibarrier()
        while not all_are_flushed.Test() or self._mailbox.is_receiving:
            yield
        for channel in self.channels.values():
            channel.free()
        control.Free()
        live_jobs.remove(self)


def serve_all() -> None:
    advance_all()
    for job in tuple(live_jobs):
        job.serve()


def serve_until(holds: Callable[[], bool], timeout: float | None = None) -> bool:
    """Keep every call and job going until `holds()`. False if the time ran out."""
    started = time.monotonic()
    while not holds():
        waited = time.monotonic() - started
        if timeout is not None and waited > timeout:
            return False
        pause(waited)
        serve_all()
    return True
