"""The calling rank, in a run or alone, with its cluster and its named groups."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import collectives
from collectives import Communicator, UnsupportedError
from collectives._calls import access
from collectives._calls.hooks import Watcher
from collectives._checks.waivers import waived_by_variable
from collectives.backend import Backend
from collectives.registry import (
    AmbientWorld,
    current_world,
    started_by_mpi_launcher,
)
from fakehccl.hccl.cluster import Cluster
from fakehccl.hccl.limits import limits_of
from fakehccl.hccl.rank_table import RankTable
from fakehccl.runtime.backend import NAME
from fakehccl.runtime.world import World

__tracebackhide__ = True

framework_size: Callable[[int], int] | None = None
"""Gives the lone rank's size from its `rank_size`. Tests for MindSpore's stub rely on it."""

framework_rank: Callable[[], int] | None = None
"""Gives its rank while `rank_id` is 0."""


@dataclass
class NamedGroup:
    members: tuple[int, ...]
    creator: int
    """The lone rank may become another rank afterwards."""
    parent: Communicator
    comm: Communicator


class RunningRank:
    """A rank whose number and size are those of the world that `init()` gives it."""

    def __init__(self, cluster: Cluster | None = None) -> None:
        self.groups: dict[str, NamedGroup] = {}
        self._cluster = cluster
        self._world: Communicator | None = None

    def world(self) -> Communicator:
        if self._world is None or access.is_closed(self._world):
            self._world = collectives.init()
        return self._world

    @property
    def rank(self) -> int:
        return self.world().rank

    @property
    def size(self) -> int:
        return self.world().size

    @property
    def cluster(self) -> Cluster:
        if self._cluster is None:
            self._cluster = Cluster(self.size)
        return self._cluster


class LoneRank:
    """The rank that `Hccl()` describes. Its settings are checked together only when used."""

    def __init__(self) -> None:
        self.groups: dict[str, NamedGroup] = {}
        self.rank_id = 0
        self.rank_size = 1
        self.rank_table: RankTable | None = None
        self.chip: str | None = None
        self.is_chosen = False
        """The user has described it, so it answers even in a process that mpiexec started."""
        self._world: tuple[int, Cluster, Communicator] | None = None

    def world(self) -> Communicator:
        known, settings = self._world, (self.rank, self.cluster)
        if known is None or known[:2] != settings or access.is_closed(known[2]):
            known = self._world = (*settings, collectives.init(NAME))
        return known[2]

    @property
    def rank(self) -> int:
        return self.rank_id or (framework_rank() if framework_rank else 0)

    @property
    def size(self) -> int:
        if framework_size and self.rank_table is None:
            return framework_size(self.rank_size)
        return self.rank_size

    @property
    def cluster(self) -> Cluster:
        if self.rank >= self.size:
            raise ValueError(
                f"Hccl().rank_id is {self.rank}, but rank_size is {self.size}; "
                "set rank_size to the number of ranks in the job"
            )
        return _describe(self.size, self.rank_table, self.chip, waived_by_variable())


# Remembered so that a default table is built once, not for each question.
_describe = functools.lru_cache(maxsize=1)(Cluster.describe)

lone = LoneRank()

# By the factory of the rank's world, which all of the rank's threads have, and no other rank.
_running: WeakKeyDictionary[object, RunningRank] = WeakKeyDictionary()


def current() -> RunningRank | LoneRank:
    if (world := current_world()) is not None:
        return _running.get(world.factory) or _running.setdefault(world.factory, RunningRank())
    if World.active:
        raise UnsupportedError(
            "HCCL was asked about a rank from a thread that is not one, while ranks are being "
            "emulated; ask from the rank's own thread"
        )
    return lone if lone.is_chosen or _process_backend() == NAME else _process_rank()


def _process_backend() -> str:
    return os.environ.get("COLLECTIVES_BACKEND") or ("mpi" if started_by_mpi_launcher() else NAME)


@functools.cache
def _process_rank() -> RunningRank:
    """This process, as one rank of a job that some other launcher started."""
    path = os.environ.get("RANK_TABLE_FILE")
    return RunningRank(Cluster.describe(collectives.init().size, path) if path else None)


def place(
    name: str, factory: Callable[..., Backend], cluster: Cluster, watchers: Sequence[Watcher] = ()
) -> AmbientWorld:
    """The world of a rank that runs on `cluster`, under its chip's limits, ready to install."""
    watchers = (*limits_of(cluster), *watchers)
    world = AmbientWorld(name, functools.partial(factory), watchers, cluster.waived)
    _running[world.factory] = RunningRank(cluster)
    return world


def place_emulated(
    backend: Backend, cluster: Cluster, watchers: Sequence[Watcher] = ()
) -> AmbientWorld:
    """The same for emulated ranks, whose backend ignores `init`'s options."""
    return place(NAME, functools.partial(_given, backend), cluster, watchers)


def _given(backend: Backend, **options: object) -> Backend:
    return backend
