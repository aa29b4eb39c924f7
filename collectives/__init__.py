"""One `Communicator` interface for collective and point-to-point calls, on any backend."""

from collectives._calls.reduction import fold
from collectives._trace.trace import Trace
from collectives.backend import Backend, Work
from collectives.call import Call
from collectives.communicator import Communicator
from collectives.errors import (
    BufferModifiedError,
    CollectiveError,
    DeadlockError,
    LeakError,
    MismatchError,
    PeerLostError,
    PlaceholderError,
    RaceError,
    UnsupportedError,
)
from collectives.placeholder import Placeholder
from collectives.registry import init

__all__ = [
    "Backend",
    "BufferModifiedError",
    "Call",
    "CollectiveError",
    "Communicator",
    "DeadlockError",
    "LeakError",
    "MismatchError",
    "PeerLostError",
    "Placeholder",
    "PlaceholderError",
    "RaceError",
    "Trace",
    "UnsupportedError",
    "Work",
    "fold",
    "init",
]
