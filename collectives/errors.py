"""What a call raises when the fault is not in one rank's arguments."""

from collections.abc import Collection
from itertools import islice


class CollectiveError(RuntimeError):
    """The base of every error that a communicator raises for a reason other than its arguments."""


class MismatchError(CollectiveError):
    """The ranks' calls do not fit together, or replicas differ."""


class DeadlockError(CollectiveError):
    """Nobody can go on, a rank that the call needs has returned, or the timeout has passed."""


class PeerLostError(CollectiveError):
    """A rank that the call needs has failed."""

    def __init__(self, message: str = "", ranks: Collection[int] = ()) -> None:
        super().__init__(message)
        # Not copied, as thousands of emulated ranks may share it. It only grows, at its end.
        self._lost, self._count = ranks, len(ranks)

    @property
    def ranks(self) -> tuple[int, ...]:
        """The world ranks that were known to have failed when this was raised."""
        return tuple(sorted(islice(self._lost, self._count)))


class LeakError(CollectiveError):
    """A rank returned with a `Work` that it never waited on."""


class BufferModifiedError(CollectiveError):
    """The input or the `out` of an i-form changed before `wait()`."""


class RaceError(CollectiveError):
    """Two ranks touched one file, one of them writing, and nothing ordered the two."""


class UnsupportedError(CollectiveError):
    """The backend or the chosen chip cannot do this call."""


class PlaceholderError(CollectiveError):
    """The values of a `Placeholder` were read."""
