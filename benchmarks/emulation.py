"""Emulated ranks against PyTorch's threaded group and bare numpy, and at scale."""

import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np

import fakehccl
from benchmarks.figure import Figure
from benchmarks.timing import median_seconds
from collectives import Communicator

RANKS, CALLS = 64, 50


def small_all_reduces(comm: Communicator) -> None:
    x = np.ones(1)
    for _ in range(CALLS):
        total = comm.all_reduce(x)
    assert total == comm.size


def small_all_reduces_in_torch() -> None:
    import torch
    import torch.distributed as dist
    from torch.testing._internal.distributed import multi_threaded_pg

    def rank_main(rank: int) -> None:
        dist.init_process_group("threaded", rank=rank, world_size=RANKS, store=store)
        x = torch.ones(1, dtype=torch.float64)
        for _ in range(CALLS):
            dist.all_reduce(x)
        totals.append(x.item())
        dist.destroy_process_group()

    store, totals, excepthook = dist.HashStore(), [], sys.excepthook
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    multi_threaded_pg._install_threaded_pg()
    threads = [threading.Thread(target=rank_main, args=(rank,)) for rank in range(RANKS)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(120)
    multi_threaded_pg._uninstall_threaded_pg()
    torch._C._distributed_c10d._set_thread_isolation_mode(False)
    sys.excepthook = excepthook
    assert totals == [float(RANKS) ** CALLS] * RANKS


def against_torch(rounds: int) -> list[Figure]:
    threads, greenlets, torch = median_seconds(
        lambda: fakehccl.run(small_all_reduces, RANKS),
        lambda: fakehccl.run(small_all_reduces, RANKS, engine="greenlet"),
        small_all_reduces_in_torch,
        rounds=rounds,
    )
    work = f"{RANKS} ranks, {CALLS} all-reduces of 8 B, start-up included"
    return [
        Figure(f"{work}, threads", threads / torch, "x multi_threaded_pg", 0.35),
        Figure(f"{work}, greenlets", greenlets / torch, "x multi_threaded_pg", 0.05),
    ]


def against_numpy(rounds: int) -> Figure:
    arrays = [np.full(1 << 20, 1e-30, np.float32) for _ in range(32)]

    def in_numpy() -> None:
        total = arrays[0] + arrays[1]
        for array in arrays[2:]:
            total += array
        for array in arrays:
            array[...] = total

    def program(comm: Communicator) -> list[float]:
        own = arrays[comm.rank]
        # From one call of rank 0's to its next, every other rank runs too.
        bare = in_numpy if comm.rank == 0 else lambda: None
        return median_seconds(lambda: comm.all_reduce(own, out=own), bare, rounds=rounds)

    ours, bare = fakehccl.run(program, len(arrays))[0]
    return Figure("32 ranks, all-reduce of 4 MiB in place", ours / bare, "x bare numpy", 1.3)


def reduce_ring_and_split(comm: Communicator) -> None:
    rank, size = comm.rank, comm.size
    assert comm.all_reduce(1) == size
    assert comm.sendrecv(rank, (rank + 1) % size, (rank - 1) % size) == (rank - 1) % size
    group = comm.split(rank // 8)
    assert group is not None
    assert group.all_reduce(1) == 8


def seconds_on_greenlets(size: int) -> float:
    started = time.perf_counter()
    fakehccl.run(reduce_ring_and_split, size, engine="greenlet")
    return time.perf_counter() - started


def peak_gibibytes() -> float:
    """Unlike `ru_maxrss`, this leaves out the process that started this one."""
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(peak[0]) / 2**20


def at_scale(few: int, many: int, rounds: int) -> list[Figure]:
    # In a process of its own, whose peak and whose heap are not those of an earlier benchmark.
    command = [sys.executable, "-m", __name__, *map(str, (few, many, rounds))]
    printed = subprocess.check_output(command, text=True, timeout=1200)
    for_few, for_many, gibibytes = map(float, printed.split())
    work, growth = f"{many:,} ranks: all-reduce, ring exchange, split", for_many / for_few
    return [
        Figure(work, gibibytes, "GiB", 3),
        Figure(work, for_many, "s"),
        Figure("the same: time for each rank", growth * few / many, f"x that at {few:,}", 2),
    ]


def whole_group(size: int, rounds: int) -> Figure:
    group, barrier = median_seconds(
        lambda: fakehccl.run(lambda comm: comm.group(range(size)).close(), size, engine="greenlet"),
        lambda: fakehccl.run(Communicator.barrier, size, engine="greenlet"),
        rounds=rounds,
    )
    return Figure(f"{size:,} ranks make a group of all", group / barrier, "x a barrier", 2.0)


def measure(small: bool) -> list[Figure]:
    return [
        *(at_scale(64, 512, 1) if small else at_scale(1024, 262_144, 15)),
        whole_group(256, 1) if small else whole_group(16_384, 3),
        against_numpy(1 if small else 7),
        *against_torch(1 if small else 31),
    ]


if __name__ == "__main__":
    few, many, rounds = map(int, sys.argv[1:])
    (for_few,) = median_seconds(lambda: seconds_on_greenlets(few), rounds=rounds)
    print(for_few, seconds_on_greenlets(many), peak_gibibytes())
