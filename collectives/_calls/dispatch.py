"""The path that every call takes: check it, show it to the watchers, hand it to the backend."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from collectives._calls.arrays import as_array
from collectives._calls.buffers import DryTransfer, GuardedTransfer, Transfer
from collectives._calls.hooks import Event, Watcher
from collectives._calls.validate import as_fields, plan
from collectives._diagnostics.callsite import Site, call_site, format_site, site_of
from collectives._diagnostics.format import format_error
from collectives.backend import Backend, Work
from collectives.call import POINT_TO_POINT, Call, Launch
from collectives.errors import BufferModifiedError, PlaceholderError
from collectives.placeholder import RUN_ALL_RANKS, Placeholder

__tracebackhide__ = True

_EVERY_RANK_GIVES_AND_GETS = frozenset({"all_reduce", "reduce_scatter", "all_gather", "all_to_all"})

_group_numbers = itertools.count(1)


class Dispatcher:
    """What one `Communicator` handle knows besides its backend."""

    __slots__ = (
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
        self.is_closed = False
        self.lent: dict[Transfer, None] | None = None
        """The non-blocking calls that have an `out`, and have not been waited for."""
        self.purpose: str | Launch | None = None
        """Set during a change of layout or a framework's call, and stamped on each call."""
        self.kept_groups: dict[bytes, Any] = {}
        """The communicators that the library made for its own use. They close with this one."""

    def child(self, backend: Backend, event: Event | None) -> Dispatcher:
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
        site, backend = site_of(sys._getframe(2)), self.backend
        if self.is_closed:
            self.require_open(kind)
        try:
            array = as_array(x, "x")
            call = plan(kind, backend.rank, backend.world_ranks, array, site, args, self.purpose)
            is_plain = (
                out is None
                and kind in _EVERY_RANK_GIVES_AND_GETS
                and type(array) is np.ndarray
                and array.itemsize <= 8  # a longdouble's padding must be cleared
                and not (call.axis or call.concat_axis or self.watchers or backend._is_dry)
            )
            if not is_plain:
                transfer = self.transfer(call, array, out, is_blocking=True)
                event = self.announce(call, is_blocking=True)
        except Exception as error:
            self.refuse(kind, site, error)
            raise
        if is_plain:  # nothing to arrange, and a Transfer would cost as much as a small call
            result = np.empty(call.result_shape or (), call.dtype)
            backend.run(call, array.ravel(), result.ravel())
            return result
        if event is None:
            return self.run_step(transfer, None)
        with timed(event):
            return self.run_step(transfer, event)

    def start(
        self, kind: str, x: object, args: tuple[object, ...], out: object = None
    ) -> Work[Any]:
        """The non-blocking call of `run`."""
        with self.turn(kind) as site:
            array = as_array(x, "x")
            call = self.plan(kind, array, site, args)
            if kind == "all_to_all" and call.result_shape is None:
                raise ValueError(
                    "iall_to_all got send_sizes but no recv_sizes, and cannot wait to learn them; "
                    "pass both, or use the blocking all_to_all"
                )
            transfer = self.transfer(call, array, out, is_blocking=False)
            event = self.announce(call, is_blocking=False)
        return self.start_steps([transfer], event)

    @contextmanager
    def turn(self, kind: str) -> Iterator[Site]:
        """Check a call inside this block. If it is refused, it still counts as a call."""
        site = call_site()
        self.require_open(kind)
        try:
            yield site
        except Exception as error:
            self.refuse(kind, site, error)
            raise

    def plan(self, kind: str, like: object, site: Site, args: tuple[object, ...]) -> Call:
        backend = self.backend
        return plan(kind, backend.rank, backend.world_ranks, like, site, args, self.purpose)

    def bare_call(self, kind: str, site: Site, **fields: Any) -> Call:
        """A call that takes no array."""
        if kind == "barrier":
            fields |= as_fields(self.purpose)
        return Call(kind=kind, world_ranks=self.backend.world_ranks, site=site, **fields)

    def transfer(self, call: Call, x: object, out: object, *, is_blocking: bool) -> Transfer:
        backend = self.backend
        if backend._is_dry and (
            len(call.world_ranks) > 1 or call.kind in POINT_TO_POINT or type(x) is Placeholder
        ):
            return DryTransfer(call, backend.rank, x, out)
        kind = GuardedTransfer if self.guards and not is_blocking else Transfer
        transfer = kind(call, backend.rank, x, out)
        if self.lent and transfer.target is not None:
            transfer.refuse_overlap(self.lent)
        return transfer

    def announce(
        self, call: Call, *, is_blocking: bool = True, halves: Sequence[Call] = ()
    ) -> Event | None:
        if not self.watchers:
            return None
        event = Event(call, self.backend.rank, self.number, is_blocking, halves)
        for watcher in self.watchers:
            watcher._notice(event)
        return event

    def run_step(self, transfer: Transfer, event: Event | None) -> Any:
        _load(transfer, event)
        self.backend.run(transfer.call, transfer.data, transfer.buffer)
        return transfer.unload(event)

    def run_part(
        self,
        whole: Call,
        kind: str,
        x: object,
        args: tuple[object, ...],
        event: Event | None = None,
        *,
        is_first: bool = False,
    ) -> Any:
        """A step of `whole`. Only the first is numbered, and watchers see only one with `event`."""
        call = replace(self.plan(kind, x, whole.site, args), _whole=whole, _follows=not is_first)
        return self.run_step(Transfer(call, self.backend.rank, x, None), event)

    def start_steps(self, transfers: Sequence[Transfer], event: Event | None) -> Work[Any]:
        works = []
        for transfer in transfers:
            _load(transfer, event)
            works.append(self.backend.start(transfer.call, transfer.data, transfer.buffer))
        if type(last := transfers[-1]) is GuardedTransfer and last.target is not None:
            self.lent = self.lent or {}
            last.lend(self.lent)
        return PendingCall(works, transfers, event)

    def refuse(self, kind: str, site: Site, error: Exception) -> None:
        # Sends and receives have no turns, and the members of a refused group are not known.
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


@contextmanager
def timed(event: Event | None) -> Iterator[None]:
    failed = True
    try:
        yield
        failed = False
    finally:
        if event is not None:
            event.end(failed=failed)


def _load(transfer: Transfer, event: Event | None) -> None:
    transfer.load()
    if event is not None:
        transfer.tamper(event)
        event.steps.append(transfer.call)


class PendingCall(Work[Any]):
    """Waits for the backend's works, then gives the result of the last transfer."""

    __slots__ = ("_error", "_event", "_result", "_transfers", "_works")

    def __init__(
        self, works: Sequence[Work[Any]], transfers: Sequence[Transfer], event: Event | None
    ) -> None:
        self._works = works
        self._transfers = transfers
        self._event = event
        self._result: Any = None
        self._error: BufferModifiedError | None = None

    def done(self) -> bool:
        return all(work.done() for work in self._works)

    def wait(self) -> Any:
        if self._error is not None:
            raise self._error
        if self._transfers:
            last = self._transfers[-1]
            try:
                self._finish()
            except BaseException as error:
                if isinstance(error, BufferModifiedError):
                    self._error = error  # the buffers may since have been put back
                if self._event is not None:
                    self._event.end(failed=True)
                raise
            finally:
                last.take_back()
        return self._result

    def _finish(self) -> None:
        for work in self._works:
            work.wait()
        for transfer in self._transfers:
            transfer.check_unchanged()
        self._result = self._transfers[-1].unload(self._event)
        if self._event is not None:
            self._event.end()
        self._works = self._transfers = ()
