"""The calls that a group has posted and not finished, and the Work that torch holds for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

import collectives
from collectives._calls.arguments import LARGEST_TAG
from collectives._calls.arrays import Array
from collectives.adapters.torch.errors import BackendDeadlockError, timing_out
from collectives.adapters.torch.futures import future_of
from collectives.adapters.torch.private import never_compiled
from collectives.adapters.torch.tensors import Landing
from collectives.errors import CollectiveError, UnsupportedError

__tracebackhide__ = True

# A prime, so that tags made of bit fields or decimal digits stay apart.
_TAG_MODULUS = 32749


class Route(NamedTuple):
    """What a send or a receive is matched by."""

    kind: str
    peer: Any
    tag: int

    @property
    def folded_tag(self) -> int:
        return self.tag if self.tag <= LARGEST_TAG else self.tag % _TAG_MODULUS


@dataclass(eq=False)
class Posted:
    """One i-form, with the memory that it reads and writes."""

    work: collectives.Work[Any]
    sources: Sequence[Array]
    targets: Sequence[Array]
    landing: Landing | None


class Pending:
    """A group's collectives finish in the order of posting, as on a device's stream.

    Programs rely on that: they take a barrier to complete what came before it, and torch abandons
    Works of its own. Sends and receives finish one by one.
    """

    def __init__(self, timeout: timedelta | None = None) -> None:
        self.timeout = timeout
        """The group's own, for a wait that names none."""
        self._collectives: dict[Posted, None] = {}
        self._messages: dict[Posted, Route] = {}
        self._has_large_tags = False

    def add(self, posted: Posted, route: Route | None) -> None:
        if route is None:
            self._collectives[posted] = None
        else:
            self._messages[posted] = route

    def require_distinct(self, new: Route) -> None:
        """Tags that fold alike could swap two messages, but only if both are pending."""
        self._has_large_tags |= new.tag > LARGEST_TAG
        for old in [*self._messages.values()] if self._has_large_tags else ():
            is_same_way = (old.kind, old.peer) == (new.kind, new.peer)
            if is_same_way and old.tag != new.tag and old.folded_tag == new.folded_tag:
                raise UnsupportedError(
                    f"tags {old.tag} and {new.tag} are both pending with one peer, and hccl takes "
                    f"tags past {LARGEST_TAG} modulo {_TAG_MODULUS}; change one, or wait first"
                )

    def finish(self, posted: Posted, timeout: timedelta | None = None) -> None:
        self._messages.pop(posted, None)
        while posted in self._collectives:
            earliest = next(iter(self._collectives))
            del self._collectives[earliest]
            self._complete(earliest, timeout)
        self._complete(posted, timeout)  # a second time only raises its error again

    def finish_conflicts(self, sources: Sequence[Array], targets: Sequence[Array]) -> None:
        """Finish the collectives that a call on this memory would race with."""
        for posted in reversed([*self._collectives]):
            if _overlap(posted.targets, [*sources, *targets]) or _overlap(posted.sources, targets):
                self.finish(posted)
                return

    def finish_all(self) -> None:
        for posted in [*self._collectives, *self._messages]:
            self.finish(posted)

    def drop_all(self) -> None:
        self._collectives.clear()
        self._messages.clear()

    def _complete(self, posted: Posted, timeout: timedelta | None) -> None:
        try:
            with timing_out(timeout or self.timeout, BackendDeadlockError):
                posted.work.wait()
        except CollectiveError:
            self.drop_all()  # the communicator is broken, and destroying it must not say so again
            raise
        if posted.landing is not None:
            posted.landing.deliver()
        # Torch keeps some Works for ever.
        posted.sources, posted.targets, posted.landing = (), (), None


def _overlap(these: Sequence[Array], those: Sequence[Array]) -> bool:
    return any(np.shares_memory(this, that) for this in these for that in those)


class Work(dist.Work):
    """Some posted calls. Other ranks run only while one waits or polls."""

    def __init__(self, pending: Pending, calls: list[Posted], results: list[torch.Tensor]) -> None:
        super().__init__()
        self._pending, self._calls, self._results = pending, calls, results
        self.timeout: timedelta | None = None

    @classmethod
    def of_nothing(cls) -> "Work":
        return cls(Pending(), [], [])

    @classmethod
    def of_all(cls, pending: Pending, works: Sequence["Work"]) -> "Work":
        calls = [call for work in works for call in work._calls]
        return cls(pending, calls, [tensor for work in works for tensor in work._results])

    @never_compiled
    def wait(self, timeout: timedelta | None = None) -> bool:
        for call in self._calls:
            self._pending.finish(call, timeout or self.timeout)
        return True

    @never_compiled
    def is_completed(self) -> bool:
        return all(call.work.done() for call in self._calls) and self.wait()

    @never_compiled
    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._results

    @never_compiled
    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        return future_of(self.result)
