"""Lets a tape or a report see what is done to sharded arrays, without their knowing of either."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from collectives.sharding.array import ShardedArray

# A context variable, because emulated ranks share module globals and may share a thread.
_watchers: ContextVar[tuple[Watcher, ...]] = ContextVar("watchers", default=())


@dataclass(frozen=True, eq=False)
class Move:
    """`result` has the values of `source`, perhaps in another layout."""

    source: ShardedArray
    result: ShardedArray


class Watcher:
    """A context manager that is told of each event announced inside its block."""

    def __enter__(self) -> Self:
        if self in _watchers.get():
            raise RuntimeError(f"this {type(self).__name__} is already open; enter it once")
        _watchers.set((*_watchers.get(), self))
        return self

    def __exit__(self, *exc_info: object) -> None:
        _watchers.set(tuple(other for other in _watchers.get() if other is not self))

    def _notice(self, event: object) -> None:
        raise NotImplementedError


def announce(event: object) -> None:
    """Tell this rank's open watchers of `event`."""
    for watcher in _watchers.get():
        watcher._notice(event)
