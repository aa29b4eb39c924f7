"""What a call raises when the fault is not in one rank's arguments."""


class CollectiveError(RuntimeError):
    """The base of every error that a communicator raises for a reason other than its arguments."""


class MismatchError(CollectiveError):
    """The ranks' calls do not fit together, or replicas differ."""


class DeadlockError(CollectiveError):
    """Nobody can go on, a rank that the call needs has returned, or the timeout has passed."""


class PeerLostError(CollectiveError):
    """A rank that the call needs has failed. `ranks` has the world ranks known to have failed."""

    def __init__(self, message: str = "", ranks: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.ranks = ranks


class LeakError(CollectiveError):
    """A rank returned with a `Work` that it never waited on."""


class BufferModifiedError(CollectiveError):
    """The input or the `out` of an i-form changed before `wait()`."""


class UnsupportedError(CollectiveError):
    """The backend or the chosen chip cannot do this call."""


class PlaceholderError(CollectiveError):
    """The values of a `Placeholder` were read."""
