"""A record of each rank's calls."""

from collectives.arguments import as_integer
from collectives.call import Call
from collectives.traffic import incoming_bytes
from collectives.watchers import Event, Watcher
from collectives.wording import format_ranks

__tracebackhide__ = True


class Trace:
    """Records calls on any backend. Pass it as `trace=` to `init()` or `fakehccl.run()`.

    Ranks are world ranks. Under MPI each process records only its own.
    """

    def __init__(self) -> None:
        self._events: dict[int, list[Event]] = {}

    def calls(self, rank: int) -> list[Call]:
        """The calls that `rank` has made, in order, on every communicator."""
        return [event.call for event in self._events_of(rank)]

    def received_bytes(self, rank: int) -> int:
        """The payload that came to `rank` from other ranks. Reductions count as a ring would."""
        return sum(
            sum(incoming_bytes(step, event.rank).values())
            for event in self._events_of(rank)
            if not event.failed
            for step in event.steps
        )

    def _events_of(self, rank: int) -> list[Event]:
        rank = as_integer(rank, "rank")
        if rank not in self._events:
            raise ValueError(
                f"rank={rank} is not in this trace, which has {format_ranks(self._events)}; "
                "pass trace= to init() or run(), and under MPI ask for the process's own rank"
            )
        return self._events[rank]

    def _enroll(self, rank: int) -> None:
        self._events.setdefault(rank, [])

    def _notice(self, event: Event) -> None:
        self._events[event.world_rank].append(event)


def as_watchers(trace: Trace | None, *ranks: int) -> tuple[Watcher, ...]:
    """The watchers that `trace=` stands for, ready to record these world ranks."""
    if trace is None:
        return ()
    if not isinstance(trace, Trace):
        raise TypeError(f"trace={trace!r} is not a Trace; pass collectives.Trace()")
    for rank in ranks:
        trace._enroll(rank)
    return (trace,)
