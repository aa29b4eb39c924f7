"""`monitored_barrier`, whose errors begin with gloo's words, because programs match on them."""

from collections.abc import Callable
from datetime import timedelta

from collectives.adapters.torch.errors import BackendDeadlockError
from collectives.adapters.torch.private import Store

__tracebackhide__ = True


def monitored_barrier(
    barrier: Callable[[timedelta], object],
    store: Store,
    rank: int,
    size: int,
    timeout: timedelta,
    *,
    names_all: bool,
) -> None:
    milliseconds = round(1000 * timeout.total_seconds())
    count = store.add(f"monitored barriers/{rank}", 1)
    try:
        barrier(max(timeout, timedelta(milliseconds=1)))  # to a wait, 0 would mean no timeout
    except BackendDeadlockError as error:
        absent = [r for r in range(size) if store.add(f"monitored barriers/{r}", 0) < count]
        if rank:
            headline = (
                f"Rank {rank} successfully reached monitoredBarrier, but received errors while "
                "waiting for send/recv from rank 0"
            )
        elif not absent or not milliseconds:
            headline = f"Rank 0 timed out in monitoredBarrier after {milliseconds} ms"
        else:
            who = f"Ranks {', '.join(map(str, absent))}" if names_all else f"Rank {absent[0]}"
            headline = f"{who} failed to pass monitoredBarrier in {milliseconds} ms"
        raise BackendDeadlockError(f"{headline}: {error}") from None
