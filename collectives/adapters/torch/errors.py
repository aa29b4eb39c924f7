"""A wait that cannot end raises an error that both torch's users and ours will catch."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist

from collectives._calls.timeouts import waiting_at_most
from collectives.errors import DeadlockError

__tracebackhide__ = True


class BackendDeadlockError(DeadlockError, dist.DistBackendError):
    """Of a call."""


class StoreDeadlockError(DeadlockError, dist.DistStoreError):
    """Of a wait for keys."""


@contextmanager
def timing_out(timeout: timedelta | None, kind: type[DeadlockError]) -> Iterator[None]:
    """Torch writes "no timeout" as None, as 0 or as a negative time."""
    seconds = timeout.total_seconds() if timeout else 0
    try:
        with waiting_at_most(seconds if seconds > 0 else None):
            yield
    except DeadlockError as error:
        if isinstance(error, kind):
            raise
        raise kind(*error.args).with_traceback(error.__traceback__) from None
