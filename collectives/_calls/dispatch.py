"""The path that every call takes: check it, show it to the watchers, hand it to the backend.

The arguments become a `Call`, and the arrays become a `Step`. Watchers, such as traces and
chip limits, see the call before anything is sent, and may refuse it. If any of that raises, the
backend is told, because a refused collective must still count as a call: otherwise this rank's next
collective would match the one that the other ranks are making now.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from sys import _getframe
from typing import Any

from numpy import ndarray

from collectives._calls.arrays import as_array
from collectives._calls.buffers import (
    CallPlan,
    Step,
    arrange,
    arrange_without_peers,
    finish,
    report,
)
from collectives._calls.dtypes import NUMPY_DTYPES
from collectives._calls.guards import BufferGuard, Pending, refuse_overlap
from collectives._calls.hooks import CallEvent, Watcher
from collectives._calls.plans import plan_call, plan_without_arguments
from collectives._diagnostics.callsite import Site, format_site, site_of
from collectives._diagnostics.format import format_error
from collectives.backend import Backend, Work
from collectives.call import POINT_TO_POINT, Call, Launch
from collectives.errors import BufferModifiedError, PlaceholderError
from collectives.placeholder import RUN_ALL_RANKS

__tracebackhide__ = True

_group_numbers = itertools.count(1)


class Dispatcher:
    """What one `Communicator` handle knows besides its backend."""

    __slots__ = (
        "arrange",
        "backend",
        "guards",
        "is_closed",
        "kept_groups",
        "lent",
        "number",
        "purpose",
        "waived",
        "watchers",
    )

    def __init__(
        self,
        backend: Backend,
        watchers: Sequence[Watcher] = (),
        number: int = 0,
        waived: tuple[str, ...] = (),
    ) -> None:
        self.backend = backend
        self.watchers = list(watchers)
        self.number = number
        self.waived = waived
        self.guards = backend.checks_buffers and "buffers" not in waived
        self.arrange = arrange_without_peers if backend._is_dry else arrange
        self.is_closed = False
        self.lent: Pending = {}
        self.purpose: str | Launch | None = None
        """Set during a change of layout or a framework's call, and stamped on each call."""
        self.kept_groups: dict[bytes, Any] = {}
        """The communicators that the library made for its own use. They close with this one."""

    def child(self, backend: Backend, event: CallEvent | None) -> Dispatcher:
        child = Dispatcher(backend, (), next(_group_numbers), self.waived)
        child.watchers = self.watchers  # one list, so that a watcher added later sees all groups
        child.guards = self.guards
        if event is not None:
            if event.check_members is not None:
                event.check_members(backend.world_ranks)
            event.created = child.number, backend.world_ranks
        return child

    def run(self, kind: str, x: object, args: tuple[object, ...], out: object = None) -> Any:
        """A blocking call on one array."""
        site, backend, arrange = site_of(_getframe(2)), self.backend, self.arrange
        if self.is_closed:
            self.require_open(kind)
        try:  # as `with self.checking(kind)` does, which would add a tenth to a small call
            if type(x) is not ndarray or x.dtype not in NUMPY_DTYPES:
                x = as_array(x, "x")
            plan = plan_call(kind, backend, x, site, args, self.purpose)
            step = arrange(plan, backend.rank, x, out)
            if self.lent:
                refuse_overlap(step, x, backend.rank, self.lent)
            event = self.announce(plan.call) if self.watchers else None
        except Exception as error:
            self.refuse(kind, site, error)
            raise
        if event is None:
            call, data, buffer, target, result = step
            backend.run(call, data, buffer)
            return result if target is None else finish(step, None)
        with timed(event):
            return self.run_step(step, event)

    def start(
        self, kind: str, x: object, args: tuple[object, ...], out: object = None
    ) -> Work[Any]:
        """A non-blocking call on one array."""
        with self.checking(kind) as site:
            array = as_array(x, "x")
            plan = self.plan(kind, array, site, args)
            if kind == "all_to_all" and plan.call.result_shape is None:
                raise ValueError(
                    "iall_to_all got send_sizes but no recv_sizes, and cannot wait to learn them; "
                    "pass both, or use the blocking all_to_all"
                )
            guards: list[BufferGuard] = []
            step = self.prepare(plan, array, out, guards)
            event = self.announce(plan.call, is_blocking=False)
        return self.start_steps([step], event, guards)

    def checking(self, kind: str) -> ArgumentCheck:
        """Check a call inside this block. If it is refused, it still counts as a call."""
        self.require_open(kind)
        return ArgumentCheck(self, kind, site_of(_getframe(2)))

    def plan(self, kind: str, like: object, site: Site, args: tuple[object, ...]) -> CallPlan:
        return plan_call(kind, self.backend, like, site, args, self.purpose)

    def bare_call(self, kind: str, site: Site, **fields: Any) -> Call:
        """A call that takes no array."""
        members = self.backend.world_ranks
        if fields:
            return Call(kind=kind, world_ranks=members, site=site, **fields)
        return plan_without_arguments(kind, members, site, self.purpose)

    def prepare(
        self, plan: CallPlan, x: object, out: object, guards: list[BufferGuard] | None
    ) -> Step:
        """The buffers of a call. A non-blocking call passes a list, to which its guard is added."""
        rank, is_guarded = self.backend.rank, guards is not None and self.guards
        step = self.arrange(plan, rank, x, out, not is_guarded)
        if self.lent:
            refuse_overlap(step, x, rank, self.lent)
        if guards is None or not is_guarded:
            return step
        guards.append(BufferGuard(step, rank, x, out is not None, self.lent))
        return guards[-1].step

    def announce(
        self, call: Call, *, is_blocking: bool = True, halves: Sequence[Call] = ()
    ) -> CallEvent | None:
        if not self.watchers:
            return None
        event = CallEvent(call, self.backend.rank, self.number, is_blocking, halves)
        for watcher in self.watchers:
            watcher._notice(event)
        return event

    def run_step(self, step: Step, event: CallEvent | None) -> Any:
        call, data, buffer, _, _ = step
        self.backend.run(call, data if event is None else report(event, call, data), buffer)
        return finish(step, event)

    def run_part(
        self,
        whole: Call,
        kind: str,
        x: object,
        args: tuple[object, ...],
        event: CallEvent | None = None,
        *,
        is_first: bool = False,
    ) -> Any:
        """A step of `whole`. Only the first is numbered, and watchers see only one with `event`."""
        call = self.plan(kind, x, whole.site, args).call
        plan = CallPlan(replace(call, _whole=whole, _follows=not is_first))
        return self.run_step(arrange(plan, self.backend.rank, x, None), event)

    def start_steps(
        self, steps: Sequence[Step], event: CallEvent | None, guards: Sequence[BufferGuard] = ()
    ) -> Work[Any]:
        for guard in guards:
            guard.start()
        works = []
        for call, data, buffer, _, _ in steps:
            sent = data if event is None else report(event, call, data)
            works.append(self.backend.start(call, sent, buffer))
        return PendingCall(works, steps, event, guards)

    def refuse(self, kind: str, site: Site, error: Exception) -> None:
        # Sends and receives are not counted, and the members of a refused group are not known.
        if kind not in POINT_TO_POINT and kind != "group":
            self.backend.refuse(self.bare_call(kind, site, _refusal=format_error(error)))

    def require_open(self, kind: str) -> None:
        if self.is_closed:
            raise ValueError(
                f"{kind} was called on a closed communicator; call it before close(), "
                "inside the `with` block"
            )

    def require_peers(self, call: Call, instead: str = "") -> None:
        if self.backend._is_dry and len(call.world_ranks) > 1:
            raise PlaceholderError(
                f"what {call} at {format_site(call.site)} gives depends on the values of other "
                f"ranks{instead}.\n{RUN_ALL_RANKS}"
            )


class ArgumentCheck:
    """Gives the user's line, and tells the backend of a call that raises inside the block."""

    __slots__ = ("_dispatcher", "_kind", "_site")

    def __init__(self, dispatcher: Dispatcher, kind: str, site: Site) -> None:
        self._dispatcher, self._kind, self._site = dispatcher, kind, site

    def __enter__(self) -> Site:
        return self._site

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            self._dispatcher.refuse(self._kind, self._site, error)


@contextmanager
def timed(event: CallEvent | None) -> Iterator[None]:
    failed = True
    try:
        yield
        failed = False
    finally:
        if event is not None:
            event.end(failed=failed)


class PendingCall(Work[Any]):
    """Waits for the backend's works, then gives the result of the last step."""

    __slots__ = ("_error", "_event", "_guards", "_received", "_result", "_steps", "_works")

    def __init__(
        self,
        works: Sequence[Work[Any]],
        steps: Sequence[Step],
        event: CallEvent | None,
        guards: Sequence[BufferGuard] = (),
    ) -> None:
        self._works = works
        self._guards = guards
        self._steps = steps
        self._event = event
        self._result: Any = None
        self._received: int | None = None
        self._error: BufferModifiedError | None = None

    @property
    def _peer_received(self) -> int | None:
        return self._received

    def done(self) -> bool:
        return all(work.done() for work in self._works)

    def wait(self) -> Any:
        if self._error is not None:
            raise self._error
        if self._steps:
            guards = self._guards
            try:
                self._finish()
            except BaseException as error:
                if isinstance(error, BufferModifiedError):
                    self._error = error  # the buffers may since have been put back
                if self._event is not None:
                    self._event.end(failed=True)
                raise
            finally:
                for guard in guards:
                    guard.stop()
        return self._result

    def _finish(self) -> None:
        for work in self._works:
            work.wait()
        for guard in self._guards:
            guard.check_unchanged()
        self._result = finish(self._steps[-1], self._event)
        if self._event is not None:
            self._event.end()
        self._received = self._works[-1]._peer_received
        self._works = self._steps = self._guards = ()
