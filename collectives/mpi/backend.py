"""A handle on one communicator: numbers each call, queues it, and waits for it.

A call takes several rounds of MPI requests: the ranks swap headers, and then move data, perhaps in
pieces. Each call is therefore a generator that yields one round's requests at a time. It can be
suspended while the program computes, or dropped when a peer fails, with no thread of its own.

Blocking and non-blocking calls both go through `_post`. A small call takes MPI about a microsecond,
so most of its time is the Python here. What does not change between a call's repeats belongs in its
`CallRoute`. Measure with `python -m benchmarks mpi` before adding to the rest.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import chain
from typing import Any

from mpi4py import MPI

from collectives._calls.arrays import Array
from collectives._calls.store import Store
from collectives._diagnostics.callsite import call_site
from collectives.backend import Backend, Work
from collectives.call import Call
from collectives.errors import CollectiveError, UnsupportedError
from collectives.mpi import groups
from collectives.mpi.channel import MpiChannel
from collectives.mpi.job import RankJob
from collectives.mpi.lanes import HandleOptions, LaneCall, Phases, busy_lanes
from collectives.mpi.progress import POLLS_AT_START, lock
from collectives.mpi.routes import CallRoute
from collectives.mpi.store import MpiStore

__tracebackhide__ = True

_MOST_ROUTES = 512


class MpiWork(Work[None]):
    __slots__ = ("_channel", "_job", "_operation")

    def __init__(self, job: RankJob, channel: MpiChannel, operation: LaneCall) -> None:
        self._job, self._channel, self._operation = job, channel, operation

    @property
    def _peer_received(self) -> int | None:
        return self._operation.peer_received

    def wait(self) -> None:
        self._job.wait_for(self._channel, self._operation)

    def done(self) -> bool:
        return self._job.poll(self._channel, self._operation)


class MpiBackend(Backend):
    name = "mpi"

    def __init__(
        self,
        job: RankJob,
        channel: MpiChannel,
        options: HandleOptions,
        *,
        owns_channel: bool = False,
    ) -> None:
        """Handles on a job's world share its channel; a group's channel ends with its handle."""
        self.channel = channel
        self.rank = channel.rank
        self.world_ranks = channel.world_ranks
        self.checks_buffers = options.check
        self._job = job
        self._options = options
        self._owns_channel = owns_channel
        self._routes: dict[int, CallRoute] = channel.routes[options.check, options.ordered]

    def start(self, call: Call, data: Array | None, out: Array | None) -> Work[Any]:
        with lock:
            operation = self._post(call, data, out, is_blocking=False)
            self._keep_open(operation)
            self._job.unwaited[operation] = self.channel
        return MpiWork(self._job, self.channel, operation)

    def refuse(self, call: Call) -> None:
        with lock:
            if self.channel.reason is None and self._job.is_running:
                self._post(call, None, None, is_blocking=False)

    def _post(self, call: Call, data: Any, out: Any, is_blocking: bool = True) -> Any:
        """Queue and start a call. Wait for a blocking one; give the `LaneCall` of any other."""
        job, channel = self._job, self.channel
        with lock:
            if channel.is_released or job.has_restrictions:
                self._require_usable()
            if channel.reason is not None:
                raise job.error_for(channel, channel.reason, call)
            job.last_call = call
            job.watchdog.quiet_since = None
            route = self._routes.get(id(call)) or self._add_route(call, data)
            if channel.open_collectives.calls and route.is_collective and call._refusal is None:
                self._refuse_other_thread(call)
            channel.numbered += route.count
            polls = POLLS_AT_START if is_blocking and not busy_lanes else 0
            lane, make_phases = route.lane, route.phases
            operation = lane.add(call, self._options, make_phases(channel.numbered, data, out))
            if route.is_queued:
                (job.queue_on_device if route.is_collective else channel.enqueue)(operation)
            lane.advance(polls)
            if channel.refusals:
                channel.check_refusals()
            if not is_blocking:
                return operation
            if operation.is_done and operation.reason is None:
                return None
            self._keep_open(operation)
        return job.wait_for(channel, operation)

    run = _post  # an alias saves each blocking call a Python function call

    def _add_route(self, call: Call, data: Array | None) -> CallRoute:
        routes = self._routes
        if len(routes) >= _MOST_ROUTES:
            # A collective's route takes far longer to make, so messages must not push it out.
            keys = [key for key, route in routes.items() if not route.is_collective]
            for key in keys if 2 * len(keys) >= len(routes) else list(routes):
                del routes[key]
        # A route keeps its call alive, so that id is not reused.
        route = routes[id(call)] = CallRoute(self.channel, self._options, call, data)
        return route

    def _name_job(self) -> str:
        return self._job.name

    def _store(self) -> Store:
        return MpiStore(self._job, self._options.timeout)

    def subgroup(self, call: Call) -> Backend:
        assert call.members is not None
        job, parent = self._job, self.channel
        members = tuple(parent.world_ranks[rank] for rank in call.members)
        with lock:
            self._require_usable()
            job.serve()
            job.sweep()
            channel = job.open_channel(parent.name_child(members), members, call.site)
            handle = MpiBackend(job, channel, self._options, owns_channel=True)
            # The first call on the new channel, so it works even if the parent is broken.
            operation = handle._post_checked(call, groups.form(channel, len(job.channels)))
        try:
            job.wait_for(channel, operation)
        except CollectiveError:
            with lock:
                if channel.reason is not None:
                    parent.leave(channel.reason)
                    parent.has_raised = True
            raise
        if channel.mpi_error is not None:
            raise UnsupportedError(
                f"MPI could not make another group, with {len(job.channels):,} open on rank "
                f"{job.rank}; close() the groups that are no longer needed"
            ) from channel.mpi_error
        return handle

    def lend_spare(self) -> MPI.Intracomm:
        """A duplicate for the user's own MPI calls. If none exists yet, this is a collective."""
        channel = self.channel
        if not channel.spare:
            call = Call(kind="to_mpi4py", world_ranks=self.world_ranks, site=call_site())
            options = replace(self._options, check=True)
            with lock:
                self._require_usable()
                channel.numbered += 1
                meet = CallRoute(channel, options, call, None).phases(channel.numbered, None, None)
                operation = self._post_checked(call, chain(meet, groups.make_spare(channel)))
            self._job.wait_for(channel, operation)
        channel.owns_spare = False
        return channel.spare

    def close(self) -> None:
        with lock:
            if self._release() and self._job.is_running:
                self._job.sweep()

    def __del__(self) -> None:
        self._release()  # this can run anywhere, so the freeing waits for the next sweep

    def _release(self) -> bool:
        if not self._owns_channel or self.channel.is_released:
            return False
        self.channel.is_released = True
        self._job.released.append(self.channel)
        return True

    def _require_usable(self) -> None:
        self._job.require_running()
        if self.channel.is_released:
            raise self._job.closed_error()

    def _refuse_other_thread(self, call: Call) -> None:
        if error := self.channel.open_collectives.find_conflict(call):
            self._job.fail_on_overlap(error, call.site)
            raise error

    def _keep_open(self, operation: LaneCall) -> None:
        """Forbid other threads' collectives on this channel until `operation` is waited for."""
        if operation.lane is self.channel.collectives:
            self.channel.open_collectives.add(operation, operation.call)

    def _post_checked(self, call: Call, phases: Phases) -> LaneCall:
        """Post a collective that the deadlock check sees, whatever the handle's options."""
        self._job.last_call, self._job.watchdog.quiet_since = call, None
        self._refuse_other_thread(call)
        lane = self.channel.collectives
        operation = lane.add(call, replace(self._options, check=True), phases)
        self._keep_open(operation)
        lane.advance()
        return operation
