"""Who is asking: a running rank or the lone one, with its cluster and its named groups."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, Token
from dataclasses import dataclass

import collectives
from collectives import Communicator, UnsupportedError
from collectives._calls import access
from collectives.registry import (
    AmbientWorld,
    ambient_world,
    current_world,
    find_factory,
    started_by_mpi_launcher,
)
from fakehccl.hccl.cluster import Cluster
from fakehccl.hccl.limits import limits_of
from fakehccl.hccl.rank_table import RankTable
from fakehccl.runtime.backend import NAME
from fakehccl.runtime.world import World

__tracebackhide__ = True

framework_size: Callable[[], int] | None = None
"""Gives the lone rank's size while `rank_size` is 1. Tests written for the old stub rely on it."""

framework_rank: Callable[[], int] | None = None
"""Likewise gives its rank while `rank_id` is 0."""


@dataclass
class Group:
    members: tuple[int, ...]
    creator: int
    """The lone rank may become another rank afterwards."""
    parent: Communicator
    comm: Communicator


class RunningRank:
    """A rank whose number and size are those of the world that `init()` gives it."""

    def __init__(self, cluster: Cluster | None = None) -> None:
        self.groups: dict[str, Group] = {}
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
        self.groups: dict[str, Group] = {}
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
        is_unset = self.rank_size == 1 and self.rank_table is None
        return framework_size() if is_unset and framework_size else self.rank_size

    @property
    def cluster(self) -> Cluster:
        if self.rank >= self.size:
            raise ValueError(
                f"Hccl().rank_id is {self.rank}, but rank_size is {self.size}; "
                "set rank_size to the number of ranks in the job"
            )
        return _describe(self.size, self.rank_table, self.chip)


# Remembered so that a default table is built once, not for each question.
_describe = functools.lru_cache(maxsize=1)(Cluster.describe)

lone = LoneRank()

# The world's factory tells a rank from the one whose context it inherited.
_running: ContextVar[tuple[object, RunningRank] | None] = ContextVar("hccl_rank", default=None)


def current() -> RunningRank | LoneRank:
    if (world := current_world()) is not None:
        known = _running.get()
        if known is None or known[0] is not world.factory:
            _running.set(known := (world.factory, RunningRank()))
        return known[1]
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


def place_on(cluster: Cluster) -> Token[tuple[object, RunningRank] | None]:
    """Tell the ambient world's rank where it runs. The runner has installed the chip's limits."""
    world = current_world()
    assert world is not None
    return _running.set((world.factory, RunningRank(cluster)))


@contextmanager
def on_cluster(cluster: Cluster) -> Iterator[None]:
    """Place this rank on `cluster`. The chip's limits apply to what `init()` gives in the block."""
    world = current_world()
    if world is None:
        world = AmbientWorld(_process_backend(), find_factory(_process_backend()))
    if missing := [limits for limits in limits_of(cluster) if limits not in world.watchers]:
        world = world._replace(watchers=(*missing, *world.watchers))
    outer_world = ambient_world.set(world)
    outer_rank = place_on(cluster)
    try:
        yield
    finally:
        _running.reset(outer_rank)
        ambient_world.reset(outer_world)
