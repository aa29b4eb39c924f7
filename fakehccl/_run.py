"""Runs a function on every rank of an emulated world."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

from collectives import Communicator, Trace
from collectives._calls.arguments import as_integer
from collectives._calls.dispatch import Dispatcher
from collectives._calls.hooks import Watcher
from collectives._trace.trace import as_watchers
from collectives.errors import CollectiveError, PeerLostError
from collectives.registry import AmbientWorld, ambient_world
from fakehccl.faults import Fault, Injector
from fakehccl.hccl.cluster import Cluster, TableLike, as_table
from fakehccl.hccl.limits import limits_of
from fakehccl.hccl.state import place_on
from fakehccl.runtime.backend import NAME, FakeBackend
from fakehccl.runtime.compute_threads import limit_for_new_thread, one_compute_thread
from fakehccl.runtime.engines.swap import NumpyRandom, PythonRandom, WarningFilters
from fakehccl.runtime.rank import Rank
from fakehccl.runtime.switching import ENGINES, MOST_THREADS
from fakehccl.runtime.world import World

__tracebackhide__ = True

MOST_RANKS = 65_536


def run(
    fn: Callable[..., Any],
    size: int | None = None,
    *,
    args: Sequence[Any] = (),
    engine: str = "thread",
    seed: int | None = None,
    trace: Trace | None = None,
    rank_table: TableLike | None = None,
    chip: str | None = None,
    faults: Iterable[Fault] = (),
    return_exceptions: bool = False,
) -> list[Any]:
    """Call `fn(comm, *args)` on `size` emulated ranks, and give the results in rank order.

    Each rank gets a deep copy of `args`. On `engine="thread"` it also has its own thread-locals
    and its own state of `random` and `np.random`; "greenlet" shares those, and is quicker.
    A `seed` shuffles the order in which ranks run, the same way each time.
    A `rank_table` sets the size and the servers; a `chip` refuses what that chip would.

    The first exception in a rank is raised as itself. With `return_exceptions`, each failed
    rank's exception takes the place of its result instead.
    """
    check_program(fn, args)
    emulation = Emulation(
        size, engine=engine, seed=seed, trace=trace, rank_table=rank_table, chip=chip, faults=faults
    )
    emulation.run(lambda comm: fn(comm, *copy.deepcopy(args)))
    return emulation.outcomes() if return_exceptions else emulation.results()


def check_program(fn: object, args: object) -> None:
    if not callable(fn):
        raise TypeError(f"fn={fn!r} cannot be called; pass a function that takes a communicator")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args is a {type(args).__name__}; pass a tuple, such as args=(x,)")


def as_size(size: object) -> int:
    if size is None:
        raise TypeError("size is missing; pass the number of ranks, or a rank_table")
    count = as_integer(size, "size")
    if not 1 <= count <= MOST_RANKS:
        raise ValueError(f"size={count} is out of range; use 1 to {MOST_RANKS:,} ranks")
    return count


def as_cluster(size: object, rank_table: TableLike | None, chip: str | None) -> Cluster:
    table = as_table(rank_table)
    return Cluster.describe(as_size(table.size if table and size is None else size), table, chip)


class Emulation:
    """One run, in steps, for the launcher and the plugin, which add state and word failures."""

    def __init__(
        self,
        size: int | None,
        *,
        engine: str = "thread",
        seed: int | None = None,
        trace: Trace | None = None,
        rank_table: TableLike | None = None,
        chip: str | None = None,
        faults: Iterable[Fault] = (),
    ) -> None:
        self.cluster = as_cluster(size, rank_table, chip)
        size = self.cluster.size
        if not isinstance(engine, str) or engine not in ENGINES:
            raise ValueError(f"engine={engine!r} is unknown; use 'thread' or 'greenlet'")
        if engine == "thread" and size > MOST_THREADS:
            raise ValueError(
                f"size={size} is past the limit of {MOST_THREADS:,} threads; use engine='greenlet'"
            )
        seed = None if seed is None else as_integer(seed, "seed")
        self.world = World(size, ENGINES[engine], seed)
        self._injector = Injector(faults, self.world) if faults else None
        self._is_threaded = engine == "thread"
        self.watchers: list[Watcher] = limits_of(self.cluster)
        """In the order in which they see a call. One that refuses it hides it from the rest."""
        self.watchers += [self._injector] if self._injector else []
        self.watchers += as_watchers(trace, *range(size))
        self.generators = [PythonRandom(), NumpyRandom()] if self._is_threaded else []

    def run(self, program: Callable[[Communicator], Any]) -> None:
        """Run `program` as each rank. Only an interrupt is raised."""
        world = self.world

        def body(rank: Rank) -> Any:
            backend = FakeBackend(rank, world.channel, rank.index)
            ambient_world.set(AmbientWorld(NAME, lambda **options: backend, self.watchers))
            place_on(self.cluster)
            with limit_for_new_thread() if self._is_threaded else nullcontext():
                return program(Communicator._over(Dispatcher(backend, self.watchers)))

        for state in self.generators:
            world.scheduler.isolate(state)
        if self._is_threaded:
            world.scheduler.isolate(WarningFilters())
        with one_compute_thread():
            world.run(body)
        if self._injector is not None and not world.failed:
            self._injector.warn_of_misses()

    def first_failed(self) -> Rank | None:
        """The rank whose exception best explains the failure of the run."""
        failed = self.world.failed
        if failed and isinstance(failed[0].error, CollectiveError):
            # A rank that made a call while it handled an exception raised before any of them.
            for rank in failed:
                assert rank.error is not None
                context = rank.error.__context__
                is_own = context is not None and not isinstance(context, CollectiveError)
                if is_own and not isinstance(rank.error, PeerLostError):
                    return rank
        return failed[0] if failed else None

    def results(self) -> list[Any]:
        if (rank := self.first_failed()) is not None:
            raise self._noted(rank)
        return self.world.results

    def outcomes(self) -> list[Any]:
        """Each rank's result or exception. What is not an error, such as a skip, is raised."""
        for rank in self.world.failed:
            error = self.world.results[rank.index] = self._noted(rank)
            if not isinstance(error, Exception | SystemExit):
                raise error
        return self.world.results

    def _noted(self, rank: Rank) -> BaseException:
        assert rank.error is not None
        size, seed = len(self.world.ranks), self.world.seed
        rank.error.add_note(f"Raised on rank {rank.index} of {size}, with seed={seed}.")
        return rank.error
