"""What each rank of the benchmark does, on either backend."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from collectives import Communicator
from collectives._calls.dtypes import as_dtype
from fakehccl.cli.bench.kinds import KINDS
from fakehccl.cli.bench.patterns import pattern_of, patterns_of, reduced_pattern, stretch


class Settings(NamedTuple):
    """Plain data, as it travels to MPI ranks as JSON."""

    cases: list[tuple[str, int]]
    """A kind and a size in bytes, which is a whole number of elements in each block."""
    dtype: str
    op: str
    root: int
    iterations: int
    warm_ups: int
    checks: bool


class Measurement(NamedTuple):
    kind: str
    nbytes: int
    seconds: float
    """The mean of one call, on the slowest rank."""
    wrong_ranks: list[int] | None
    """None if results were not checked."""


def measure_all(
    comm: Communicator, settings: Settings, report: Callable[[Measurement], object]
) -> None:
    """Rank 0 calls `report` for each case, as soon as it is done."""
    for kind, nbytes in settings.cases:
        found = comm.gather(np.array([_measure(comm, settings, kind, nbytes)]))
        if comm.rank == 0:
            wrong = np.flatnonzero(found[:, 1]).tolist() if settings.checks else None
            report(Measurement(kind, nbytes, float(found[:, 0].max()), wrong))


def _measure(comm: Communicator, settings: Settings, name: str, nbytes: int) -> tuple[float, bool]:
    """This rank's seconds for a call, and whether its result was wrong."""
    kind, dtype, op, root = KINDS[name], as_dtype(settings.dtype), settings.op, settings.root
    count = nbytes // dtype.itemsize
    block = count // comm.size if kind.has_blocks else count
    result = kind.result(comm.rank, comm.size, root)
    x = stretch(pattern_of(comm.rank, dtype), 0, block if kind.gives_one_block else count)
    out = None if result is None else np.empty(len(result.sources or [0]) * block, dtype)
    for _ in range(settings.warm_ups):
        kind.run(comm, x, out, op, root)
    if out is not None:
        out.fill(0)  # only what the timed calls write may pass the check
    comm.barrier()
    start = time.perf_counter()
    for _ in range(settings.iterations):
        kind.run(comm, x, out, op, root)
    seconds = (time.perf_counter() - start) / settings.iterations
    comm.barrier()  # a rank that went on to check would be timed by those that share its core
    if result is None or out is None or not settings.checks:
        return seconds, False
    if result.sources is None:
        pattern = reduced_pattern(comm.size, dtype, op)
    else:
        pattern = patterns_of(result.sources, dtype)
    expected = stretch(pattern, result.block * block, block).ravel()
    return seconds, not np.array_equal(out.view(np.uint8), expected.view(np.uint8))
