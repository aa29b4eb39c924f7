"""The protocol between `Communicator` and whatever moves the data."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, Generic, TypeVar

import numpy as np

from collectives._calls.arrays import Array
from collectives._calls.hooks import Watcher
from collectives._calls.store import Store
from collectives.call import Call

__tracebackhide__ = True

T_co = TypeVar("T_co", covariant=True)


class Work(ABC, Generic[T_co]):
    """A call that has been started. Every `Work` must be waited on."""

    __slots__ = ()

    @abstractmethod
    def wait(self) -> T_co:
        """Block until the call is complete, and give its result. It may be called again."""

    @abstractmethod
    def done(self) -> bool:
        """Let the call make progress, and tell whether `wait()` would return or raise at once."""


class Backend(ABC):
    """One rank's end of one communicator.

    `Communicator` checks arguments, arranges memory and records traces. A backend moves flat
    arrays, folds them with `collectives.fold` and, if it can, compares the ranks' calls.
    """

    name: str
    """What `comm.backend` gives."""
    rank: int
    """This rank's place in `world_ranks`."""
    world_ranks: tuple[int, ...]
    """The members, numbered as in the whole job."""
    checks_buffers: bool = True
    """Whether `Communicator` watches the buffers of i-forms, at the cost of copying them."""
    _is_dry: bool = False
    """The peers are absent: calls get no arrays, and their results are Placeholders."""
    _watchers: tuple[Watcher, ...] = ()
    """They see every call on the handle that `init()` makes of this backend."""

    @abstractmethod
    def start(self, call: Call, data: Array | None, out: Array | None) -> Work[Any]:
        """Begin `call` without waiting for other ranks. Raise `UnsupportedError` for a new kind.

        `data` is this rank's input and `out` takes its result; each is None on a rank that has
        none. Both are flat and contiguous, hold the ranks' parts one after another (see
        `Call.send_counts` and `Call.recv_counts`), and are lent until the `Work` is complete.
        `data` must not be changed. They never overlap, except that `out` may be `data` itself in
        `all_reduce` and `broadcast`.
        """

    def run(self, call: Call, data: Array | None, out: Array | None) -> None:
        """The blocking form of `start`, for a backend that can do it quicker."""
        self.start(call, data, out).wait()

    @abstractmethod
    def subgroup(self, call: Call) -> Backend:
        """A new communicator of `call.members`, once they have all asked for it."""

    def split(self, call: Call, color: int | None, key: int) -> Backend | None:
        """A new communicator of the ranks with this color, ordered by key and then by rank."""
        size = len(self.world_ranks)
        own = np.array([color is not None, color or 0, key], np.int64)
        table = np.empty((size, 3), np.int64)
        step = replace(
            call, kind="all_gather", shape=(3,), dtype=own.dtype, result_shape=(3 * size,)
        )
        self.run(replace(step, _whole=call), own, table.ravel())
        if color is None:
            return None
        ranks = np.flatnonzero((table[:, :2] == own[:2]).all(axis=1))
        members = ranks[np.argsort(table[ranks, 2], kind="stable")]
        return self.subgroup(replace(call, members=tuple(members.tolist())))

    def refuse(self, call: Call) -> None:  # noqa: B027 (optional)
        """This rank's next collective was refused for its arguments. Must not block or raise.

        A backend that compares calls counts it as a turn, so that the next call of this rank
        cannot pair with this call of the others.
        """

    def _name_job(self) -> str | None:
        """A name that this job's ranks share and no other job has, by which their traces merge."""
        return None

    def _store(self) -> Store | None:
        """The key-value store of this rank's job, if the backend carries one."""
        return None

    def close(self) -> None:  # noqa: B027 (optional)
        """Release what this handle holds. Must not block; started calls still complete."""
