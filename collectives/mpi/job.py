"""A set of MPI processes that make calls together, learn of each other's errors and end together.

MPI has no way to tell a rank that its peer has raised or returned. So a job has a communicator of
its own for control messages, which every wait reads, as does a background thread. `serve` hands
each message to the channel, the store or the watchdog that it concerns.

A rank whose program has ended cannot simply exit. Another rank may still wait for it, and only its
report lets that be diagnosed. The first rank also holds the store and runs the deadlock check. So
a job ends in steps: all ranks say that they have ended, then all control messages are delivered,
and only then are the communicators freed.
"""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from mpi4py import MPI

from collectives._diagnostics.callsite import NOWHERE, Site, call_site, format_site
from collectives._diagnostics.deadlock import Failed, Reason, Returned, error_for, leak_error
from collectives._diagnostics.format import format_error
from collectives.call import Call
from collectives.errors import CollectiveError, DeadlockError, MismatchError, UnsupportedError
from collectives.mpi.algorithms import HEADER_TAG
from collectives.mpi.channel import WORLD, CallWait, MpiChannel
from collectives.mpi.groups import connect
from collectives.mpi.lanes import LaneCall, advance_all
from collectives.mpi.monitor import messages
from collectives.mpi.monitor.activity import NewThreads
from collectives.mpi.monitor.mailbox import Mailbox
from collectives.mpi.monitor.store import StoreClient, StoreServer
from collectives.mpi.monitor.watchdog import Wait, Watchdog
from collectives.mpi.progress import (
    QUICK_POLLS,
    QUICK_POLLS_BEFORE_YIELDING,
    BackgroundPoller,
    lock,
    mpi_allows_threads,
    pause,
)

__tracebackhide__ = True

# Released groups are remembered for a while: their counts show that a late report is no deadlock.
_MOST_RETIRED = 128

live_jobs: list[RankJob] = []
os.register_at_fork(after_in_child=live_jobs.clear)  # a child is no rank


class RankJob:
    """Every process of `parent` makes one. `world_ranks` are their names in calls and errors.

    The methods that wait or poll take the lock themselves. The caller holds it for the rest.
    """

    def __init__(
        self, parent: MPI.Intracomm, world_ranks: tuple[int, ...], timeout: float | None
    ) -> None:
        if (MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 0) < HEADER_TAG:
            raise UnsupportedError(f"this MPI has no tags up to {HEADER_TAG}; use another")
        self.world_ranks = world_ranks
        self.rank = world_ranks[parent.Get_rank()]
        self.last_call: Call | None = None
        self._new_threads = NewThreads()
        self._last_on_device: LaneCall | None = None
        self.unwaited: dict[LaneCall, MpiChannel] = {}
        self.channels: dict[bytes, MpiChannel] = {}
        self.released: deque[MpiChannel] = deque()
        self.lost: dict[int, messages.Lost] = {}
        self.mailbox = Mailbox(self._duplicate(parent, timeout), world_ranks)
        self.store_client = StoreClient(self.mailbox)
        self._store_server = StoreServer(self.mailbox)
        self.watchdog = Watchdog(self.mailbox, self.channels, self._store_server)
        self._only_thread = None if mpi_allows_threads() else threading.get_ident()
        self.has_restrictions = self._only_thread is not None
        """Whether `require_running` can raise."""
        self._overlap: MismatchError | None = None
        self._retired: deque[MpiChannel] = deque()
        self._early: dict[bytes, list[tuple[int, Any]]] = {}
        self._deferred: list[tuple[int, int, Any]] = []
        self._closing: Iterator[None] | None = None
        self.world = self.open_channel(WORLD, world_ranks, NOWHERE)
        self.world.comm, self.world.spare = self._duplicate(parent, timeout), parent
        self.name = self._agree_on_name()
        with lock:
            live_jobs.append(self)
            _poller.start()

    def _agree_on_name(self) -> str:
        name = bytearray(os.urandom(8))
        serve_until(self.mailbox.comm.Ibcast(name, 0).Test)  # all have just made the duplicates
        return name.hex()

    def _duplicate(self, parent: MPI.Intracomm, timeout: float | None) -> MPI.Intracomm:
        comm, request = parent.Idup()
        if not serve_until(request.Test, timeout):
            raise DeadlockError(
                f"rank {self.rank} has waited past the timeout of {timeout:g} s at "
                f"{format_site(call_site())}; every rank must call init() or from_mpi4py()"
            )
        return comm

    def open_channel(self, name: bytes, world_ranks: tuple[int, ...], site: Site) -> MpiChannel:
        channel = self.channels[name] = MpiChannel(
            self.mailbox, name, world_ranks, site, self.channels
        )
        for sender, message in self._early.pop(name, ()):
            self._hear_of_channel(sender, message)
        for peer in self.lost.keys() & set(world_ranks):
            channel.lose(peer, self.lost[peer].failure, {})
        return channel

    def queue_on_device(self, operation: LaneCall) -> None:
        """Run a collective only after the rank's earlier ones in its device's queue."""
        last, self._last_on_device = self._last_on_device, operation
        if last is None or last.is_done or last.lane is operation.lane:
            return
        if last.call._launch.device_queue == operation.call._launch.device_queue:
            operation.queue_behind(last)

    def wait_for(self, channel: MpiChannel, operation: LaneCall) -> None:
        self.require_thread()
        try:
            with lock:
                self.unwaited.pop(operation, None)
                _poller.program_has_polled = True
                for poll in range(QUICK_POLLS):
                    if operation.is_done:
                        break
                    if poll >= QUICK_POLLS_BEFORE_YIELDING:
                        os.sched_yield()
                    advance_all()
            if not operation.is_done:
                self.wait_and_serve(CallWait(channel, operation))
            is_open = operation in channel.open_collectives.calls and operation.options.check
            if is_open and threading.active_count() != self._new_threads.count:
                self._new_threads.settle(lambda: self._overlap is not None)
        finally:
            channel.open_collectives.remove(operation)
        with lock:  # another thread may be in the middle of failing the call
            if operation.reason is not None:
                channel.leave(operation.reason)
                raise self.error_for(channel, operation.reason, operation.call)

    def wait_and_serve(self, wait: Wait) -> None:
        started = time.monotonic()
        try:
            while True:
                with lock:
                    serve_all()
                    if wait.is_done:
                        return
                    waited = time.monotonic() - started
                    self.watchdog.watch(wait, waited, is_blocked=True)
                pause(waited, is_moving_data=wait.is_moving_data)
        finally:
            with lock:
                self.watchdog.end_wait()

    def poll(self, channel: MpiChannel, operation: LaneCall) -> bool:
        self.require_thread()
        if (
            operation.is_done
        ):  # to end the wait now would delay the timeout of a call polled beside it
            return True
        with lock:
            serve_all()
            if not operation.is_done:
                now = time.monotonic()
                operation.first_polled = operation.first_polled or now
                # A rank that polls between calls is not waiting.
                waited = now - max(operation.first_polled, self.watchdog.quiet_since or now)
                self.watchdog.watch(CallWait(channel, operation), waited, is_blocked=False)
            if operation.is_done:
                self.watchdog.end_wait()
                return True
        pause(0)
        return False

    def first_failures(self) -> set[int]:
        """The ranks known to have failed by themselves."""
        return {message.failure.rank for message in self.lost.values()}

    def error_for(self, channel: MpiChannel, reason: Reason, call: Call) -> Exception:
        """The error that a call on a channel that this rank has left must now raise."""
        channel.has_raised = True
        lost = self.first_failures()
        return error_for(reason, self.rank, call, lost, lost.union(self.lost))

    @property
    def is_running(self) -> bool:
        """Whether this thread may begin a call."""
        return (
            self._closing is None
            and self._overlap is None
            and (self._only_thread is None or self._only_thread == threading.get_ident())
        )

    def require_running(self) -> None:
        self.require_thread()
        if self._overlap is not None:
            raise MismatchError(*self._overlap.args)
        if self._closing is not None:
            raise self.closed_error()

    def closed_error(self) -> UnsupportedError:
        return UnsupportedError(
            f"this communicator belongs to rank {self.rank}, which has ended or closed "
            "it; use a communicator only inside the function that was given it"
        )

    def require_thread(self) -> None:
        if self._only_thread is not None and self._only_thread != threading.get_ident():
            raise UnsupportedError(
                f"a second thread of rank {self.rank} used its communicator, but MPI was not "
                "started with MPI_THREAD_MULTIPLE; leave mpi4py.rc.thread_level at its default, "
                "or make every call from the thread that called init()"
            )

    def serve(self) -> bool:
        """Act on the messages that have come. True if there were any."""
        pending, self._deferred = self._deferred + self.mailbox.collect(), []
        for sender, deadlocks, message in pending:
            if deadlocks > self.mailbox.deadlocks:  # it came before the verdict that caused it
                self._deferred.append((sender, deadlocks, message))
            elif isinstance(message, messages.Lost):
                self._hear_of_loss(sender, message)
            elif isinstance(message, messages.StoreRequest):
                self._store_server.hear(sender, message)
            elif isinstance(message, messages.StoreReply):
                self.store_client.hear(message)
            elif hasattr(message, "channel"):
                self._hear_of_channel(sender, message)
            else:
                self.watchdog.hear(sender, deadlocks, message)
        if self._closing is not None:
            next(self._closing, None)
        return bool(pending)

    def _hear_of_loss(self, sender: int, message: messages.Lost) -> None:
        self.lost[sender] = message
        self._store_server.hear_failure(message.failure)
        for name, channel in self.channels.items():
            if sender in channel.world_ranks:
                channel.lose(sender, message.failure, message.settled.get(name, {}))

    def _hear_of_channel(self, sender: int, message: Any) -> None:
        channel = self.channels.get(message.channel)
        if channel is None:  # this rank has yet to ask for that group
            self._early.setdefault(message.channel, []).append((sender, message))
        elif isinstance(message, messages.Left):
            channel.lose(sender, message.reason, message.settled)
        elif isinstance(message, messages.Refused):
            channel.hear_refusal(sender, message.position, message.call)
        elif isinstance(message, messages.Arrived):
            channel.arrivals[sender] = message.has_room_for_spare
        else:
            connect(channel, message.makes_spare)

    def sweep(self) -> None:
        """Free the groups whose handles are gone. A job with none left is over."""
        for _ in range(len(self.released)):  # a finalizer may append at any moment
            channel = self.released.popleft()
            (self._retired if channel.is_idle else self.released).append(channel)
        while len(self._retired) > _MOST_RETIRED:
            if (channel := self._retired.popleft()) is not self.world:
                self.channels.pop(channel.name).free()
        is_over = not self.unwaited and all(c.is_released for c in self.channels.values())
        if is_over and self._overlap is None:  # else it stays, for `find_fault` at the exit
            self.end(None)

    def fail_on_overlap(self, error: MismatchError, site: Site) -> None:
        """Fail this rank now, since the thread that gets `error` may swallow it."""
        self._overlap, self.has_restrictions = error, True
        self._leave_all(Failed(self.rank, format_error(error), site), error)

    def find_fault(self) -> CollectiveError | None:
        """What must fail this rank even though its program has returned."""
        if self._overlap is not None:
            return MismatchError(*self._overlap.args)
        leaked = [op.call for op, channel in self.unwaited.items() if not channel.has_raised]
        return leak_error(self.rank, leaked) if leaked else None

    def end(self, error: BaseException | None) -> None:
        """This rank has returned or failed. The job lives on until every rank has said so."""
        if self._closing is not None:
            return
        if self._overlap is None and error is not None:
            failure = Failed.of(self.rank, error)
            self._leave_all(failure, failure)
        elif self._overlap is None:
            self.watchdog.end(Returned(self.last_call))
        self._closing, self.has_restrictions = self._close(), True

    def _leave_all(self, failure: Failed, own_reason: Reason) -> None:
        settled = {name: channel.abandon(own_reason) for name, channel in self.channels.items()}
        self.unwaited.clear()  # a rank that has failed is not also blamed for a leak
        self.mailbox.send(messages.Lost(failure, settled), *self.mailbox.others)
        self.store_client.fail_all(own_reason)
        self._store_server.hear_failure(failure)
        self.watchdog.end(failure)

    def _close(self) -> Iterator[None]:
        control = self.mailbox.comm
        all_have_ended = control.Ibarrier()
        while not all_have_ended.Test():
            yield
        ended = DeadlockError("the job has ended")
        for channel in self.channels.values():
            if not channel.is_idle:  # a refused call that nobody matched, or a thread's call
                channel.leave(ended)
                channel.collectives.fail_from(0, ended)
        self.store_client.fail_all(ended)
        self.mailbox.is_silent = True
        while not self.mailbox.is_flushed():
            yield
        all_are_flushed = control.Ibarrier()
        while not all_are_flushed.Test() or self.mailbox.is_receiving:
            yield
        while any(channel.is_connecting for channel in self.channels.values()):
            yield
        for channel in self.channels.values():
            channel.free()
        control.Free()
        live_jobs.remove(self)


def _poll() -> bool:
    is_moving = advance_all()
    for job in tuple(live_jobs):
        is_moving |= job.serve()
    return is_moving


_poller = BackgroundPoller(_poll, lambda: bool(live_jobs))


def serve_all() -> None:
    with lock:
        _poller.program_has_polled = True
        _poll()


def find_fault() -> CollectiveError | None:
    """What must fail this rank in any job, even though its program has returned."""
    with lock:
        return next(filter(None, (job.find_fault() for job in live_jobs)), None)


def end_all(error: BaseException | None) -> None:
    with lock:
        for job in tuple(live_jobs):
            job.end(error)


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
