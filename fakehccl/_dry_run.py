"""`fakehccl.dry_run`, and the backend of a rank that runs without its peers."""

from __future__ import annotations

import contextvars
import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from collectives import Backend, Call, Trace, UnsupportedError, Work
from collectives._calls.arguments import as_rank
from collectives._calls.arrays import Array
from collectives._checks.waivers import Waive
from collectives._diagnostics.deadlock import leak_error
from collectives._trace.trace import as_watchers
from collectives.registry import ambient_world, init
from fakehccl.emulation.settings import as_cluster, check_program
from fakehccl.hccl import state
from fakehccl.hccl.cluster import TableLike
from fakehccl.hccl.limits import limits_of
from fakehccl.runtime.backend import NAME, FakeBackend
from fakehccl.runtime.engines.base import InlineEngine
from fakehccl.runtime.rank import current_rank
from fakehccl.runtime.world import World

__tracebackhide__ = True


class _DryWork(Work[None]):
    def __init__(self, call: Call, unwaited: dict[_DryWork, Call]) -> None:
        self._unwaited = unwaited
        unwaited[self] = call

    def wait(self) -> None:
        self._unwaited.pop(self, None)

    def done(self) -> bool:
        return True


class DryBackend(Backend):
    """A rank whose peers are absent. Only a collective in a group of one has values."""

    name = NAME
    _is_dry = True

    def __init__(
        self, rank: int, world_ranks: tuple[int, ...], unwaited: dict[_DryWork, Call]
    ) -> None:
        self.rank = rank
        self.world_ranks = world_ranks
        self._unwaited = unwaited

    def start(self, call: Call, data: Array | None, out: Array | None) -> Work[Any]:
        if data is not None and out is not None:
            out[...] = data
        return _DryWork(call, self._unwaited)

    def subgroup(self, call: Call) -> Backend:
        assert call.members is not None
        members = tuple(self.world_ranks[rank] for rank in call.members)
        return DryBackend(call.members.index(self.rank), members, self._unwaited)


def lone_backend(rank: int, size: int) -> tuple[Backend, Callable[[], None]]:
    """The world of a lone rank, and a function that raises if it has leaked a `Work`."""
    if size == 1:
        world = World(1, InlineEngine())
        world.adopt_caller()
        return FakeBackend(world, world.channel, 0), world.ranks[0].check_for_leaks
    unwaited: dict[_DryWork, Call] = {}

    def check_for_leaks() -> None:
        if unwaited:
            raise leak_error(rank, list(unwaited.values()))

    return DryBackend(rank, tuple(range(size)), unwaited), check_for_leaks


def create_backend(**options: object) -> Backend:
    """The entry point, for `init()` outside any run. It always checks, and reduces in order."""
    if World.active:
        raise UnsupportedError(
            "init() was called from a thread that is not a rank, while ranks are being emulated; "
            "make every call from the rank's own thread"
        )
    cluster = state.lone.cluster
    backend, _ = lone_backend(state.lone.rank, cluster.size)
    backend._watchers = tuple(limits_of(cluster))
    return backend


@dataclass(frozen=True)
class DryRun:
    """What `dry_run` gives.

    Attributes:
        result: What the function returned.
        calls: The calls that it made, in order.

    >>> report = fakehccl.dry_run(lambda comm: comm.barrier(), size=8)
    >>> report.result, [call.kind for call in report.calls]
    (None, ['barrier'])
    """

    result: Any
    calls: list[Call]


def dry_run(
    fn: Callable[..., Any],
    size: int | None = None,
    rank: int = 0,
    *,
    args: Sequence[Any] = (),
    rank_table: TableLike | None = None,
    chip: str | None = None,
    waive: Waive = (),
) -> DryRun:
    """Call `fn(comm, *args)` as one rank of a job, and run no other rank.

    Local work is real. A result that would come from other ranks is a `Placeholder`: it has a shape
    and a dtype, and raises if its values are read.

    Args:
        fn: What the rank runs. It takes the rank's `Communicator`.
        size: The number of ranks in the job. A `rank_table` may give it instead.
        rank: The rank to be.
        args: Further arguments, which are copied.
        rank_table: The servers and devices, as a `RankTable` or a path.
        chip: Refuse what this Ascend chip would.
        waive: The name of a check to switch off, or a list of them.

    Returns:
        A `DryRun`, with what `fn` returned and the calls that it made.

    >>> def step(comm):
    ...     return comm.all_gather(np.zeros((2, 8), np.float32)).shape
    >>> report = fakehccl.dry_run(step, size=1024, rank=7)
    >>> report.result
    (2048, 8)
    >>> print(*report.calls)
    all_gather(float32[2, 8])
    """
    check_program(fn, args)
    cluster = as_cluster(size, rank_table, chip, waive)
    rank = as_rank(rank, "rank", cluster.size)
    backend, check_for_leaks = lone_backend(rank, cluster.size)
    trace = Trace()
    world = state.place_emulated(backend, cluster, as_watchers(trace, rank))

    def main() -> Any:
        current_rank.set(None)
        ambient_world.set(world)
        return fn(init(), *copy.deepcopy(args))

    result = contextvars.copy_context().run(main)
    check_for_leaks()
    return DryRun(result, trace.calls(rank))
