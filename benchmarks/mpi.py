"""The MPI backend against raw mpi4py, on two processes of the MPI that this environment has."""

import itertools
import json
import os
import subprocess
import sys
from typing import Any, NamedTuple

import numpy as np

import collectives
from benchmarks.figure import Figure
from benchmarks.timing import median_seconds
from fakehccl.jobs.mpiexec import is_open_mpi, mpi_command

KIB, MIB = 1 << 10, 1 << 20
# For each kind: mpi4py's method, the result's length for each element of x, and its values.
KINDS = {
    "all_reduce": ("Allreduce", 1, 2),
    "all_gather": ("Allgather", 2, 1),
    "reduce_scatter": ("Reduce_scatter_block", 0.5, 2),
    "all_to_all": ("Alltoall", 1, 1),
}


class Case(NamedTuple):
    kind: str
    nbytes: int
    """Of each rank's input."""
    on_mpich: float | None = None
    """The target. Likewise the next."""
    on_open_mpi: float | None = None
    has_out: bool = False
    is_checked: bool = True

    def __str__(self) -> str:
        unit, name = next(
            (u, n) for u, n in ((MIB, "Mi"), (KIB, "Ki"), (1, "")) if u <= self.nbytes
        )
        checks = "checked" if self.is_checked else "unchecked, unordered"
        return (
            f"{checks} {self.kind} of {self.nbytes // unit} {name}B" + " with out=" * self.has_out
        )


CASES = [
    Case("all_reduce", 8, 2.5, 4),
    Case("all_reduce", 8, 2.5, 4, has_out=True),
    Case("all_reduce", 64 * KIB, 1.2, 1.2),
    Case("all_reduce", 16 * MIB, 1.1, 1.1),
    Case("all_reduce", 8, 1.8, is_checked=False),
    *(
        Case(kind, nbytes)
        for kind in ("all_gather", "reduce_scatter", "all_to_all")
        for nbytes in (16, 64 * KIB, 16 * MIB)
    ),
]


def seconds_a_call(case: Case, small: bool) -> list[float]:
    """Ours and mpi4py's. Without `out=`, each call of either gives a new array."""
    comm = collectives.init(check=case.is_checked, ordered=case.is_checked)
    from mpi4py import MPI

    (method, growth, expected), has_out = KINDS[case.kind], case.has_out
    length = (min(case.nbytes, MIB) if small else case.nbytes) // 8
    # Each round has another input. Some processors copy three times as slowly to an address
    # 16 bytes further into its page, so with one input the times would depend on where it fell.
    inputs = [np.ones(length) for _ in range(1 if case.nbytes > MIB else 8)]
    our_inputs, raw_inputs = itertools.cycle(inputs), itertools.cycle(inputs)
    out = np.empty(int(length * growth))
    calls = 2 if small else max(2, min(100, 2 * MIB // case.nbytes))
    our_call, raw_call = getattr(comm, case.kind), getattr(MPI.COMM_WORLD, method)

    def ours() -> Any:
        x = next(our_inputs)
        for _ in range(calls):
            result = our_call(x, out=out) if has_out else our_call(x)
        return result

    def mpi4py() -> Any:
        x = next(raw_inputs)
        for _ in range(calls):
            result = out if has_out else np.empty_like(out)
            raw_call(x, result)
        return result

    for work in (ours, mpi4py):
        out.fill(0)
        np.testing.assert_array_equal(work(), np.full(out.shape, expected))
    # Many short rounds, so that the median leaves out those that another process interrupts.
    rounds = 1 if small else 15 if case.nbytes > MIB else 101
    return [seconds / calls for seconds in median_seconds(ours, mpi4py, rounds=rounds)]


def measure(small: bool) -> list[Figure]:
    command = mpi_command(2, [sys.executable, "-m", __name__, json.dumps(small)])
    printed = subprocess.check_output(command.argv, env=command.environment, timeout=600)
    on_open_mpi = is_open_mpi(command.argv[0])
    return [
        Figure(
            f"{'Open MPI' if on_open_mpi else 'MPICH'}, {case} ({ours * 1e6:,.1f} us)",
            ours / raw,
            "x raw mpi4py",
            case.on_open_mpi if on_open_mpi else case.on_mpich,
        )
        for case, (ours, raw) in zip(CASES, json.loads(printed), strict=True)
    ]


def be_a_rank(small: bool) -> None:
    rank = collectives.init().rank
    if hasattr(os, "sched_setaffinity"):  # two ranks that share a core would time the scheduler
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[rank * len(cores) // 2]})
    times = [seconds_a_call(case, small) for case in CASES]
    if rank == 0:
        print(json.dumps(times))


if __name__ == "__main__":
    be_a_rank(json.loads(sys.argv[1]))
