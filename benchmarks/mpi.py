"""The MPI backend's all-reduce against raw mpi4py, on two processes."""

import json
import subprocess
import sys

import numpy as np

import collectives
from benchmarks.figure import Figure
from benchmarks.timing import median_seconds
from fakehccl.jobs.mpiexec import mpi_command

CHECKED: dict[str, bool] = {}
UNCHECKED = {"check": False, "ordered": False}

# The name, the options, bytes, calls in a round, and the target.
CASES = [
    ("checked, ordered all-reduce of 8 B", CHECKED, 8, 5000, 4.0),
    ("checked, ordered all-reduce of 64 KiB", CHECKED, 64 << 10, 1000, 1.6),
    ("checked, ordered all-reduce of 16 MiB", CHECKED, 16 << 20, 5, 1.1),
    ("unchecked, unordered all-reduce of 8 B", UNCHECKED, 8, 5000, 2.5),
]


def seconds_a_call(options: dict[str, bool], nbytes: int, calls: int) -> list[float]:
    """Ours and mpi4py's. Each call of either gives a new array."""
    from mpi4py import MPI

    comm, raw, x = collectives.init(**options), MPI.COMM_WORLD, np.ones(nbytes // 8)

    def ours() -> None:
        for _ in range(calls):
            total = comm.all_reduce(x)
        assert total[-1] == 2

    def mpi4py() -> None:
        for _ in range(calls):
            total = np.empty_like(x)
            raw.Allreduce(x, total)
        assert total[-1] == 2

    return [seconds / calls for seconds in median_seconds(ours, mpi4py, rounds=15)]


def measure() -> list[Figure]:
    command = mpi_command(2, [sys.executable, "-m", __name__])
    printed = subprocess.check_output(command.argv, env=command.environment, timeout=600)
    return [
        Figure(f"{name} ({ours * 1e6:,.1f} us)", ours / raw, "x raw mpi4py", target)
        for (name, *_, target), (ours, raw) in zip(CASES, json.loads(printed), strict=True)
    ]


if __name__ == "__main__":
    times = [seconds_a_call(*case[1:4]) for case in CASES]
    if collectives.init().rank == 0:
        print(json.dumps(times))
