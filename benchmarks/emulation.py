"""Emulated ranks against PyTorch's threaded group and bare numpy, and at scale."""

import resource
import subprocess
import sys
import threading
import time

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


def against_torch() -> list[Figure]:
    threads, greenlets, torch = median_seconds(
        lambda: fakehccl.run(small_all_reduces, RANKS),
        lambda: fakehccl.run(small_all_reduces, RANKS, engine="greenlet"),
        small_all_reduces_in_torch,
    )
    work = f"{RANKS} ranks, {CALLS} all-reduces of 8 B, start-up included"
    return [
        Figure(f"{work}, threads", threads / torch, "x multi_threaded_pg", 1.0),
        Figure(f"{work}, greenlets", greenlets / torch, "x multi_threaded_pg", 0.1),
    ]


def against_numpy() -> Figure:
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
        return median_seconds(lambda: comm.all_reduce(own, out=own), bare)

    ours, bare = fakehccl.run(program, len(arrays))[0]
    return Figure("32 ranks, all-reduce of 4 MiB in place", ours / bare, "x bare numpy", 1.3)


def reduce_ring_and_split(comm: Communicator) -> None:
    rank, size = comm.rank, comm.size
    assert comm.all_reduce(1) == size
    assert comm.sendrecv(rank, (rank + 1) % size, (rank - 1) % size) == (rank - 1) % size
    group = comm.split(rank // 8)
    assert group is not None
    assert group.all_reduce(1) == 8


def at_scale() -> list[Figure]:
    few, many = median_seconds(
        lambda: fakehccl.run(reduce_ring_and_split, 1024, engine="greenlet"),
        lambda: fakehccl.run(reduce_ring_and_split, 16_384, engine="greenlet"),
        rounds=3,
    )
    # In a process of its own, whose peak is not that of an earlier benchmark.
    printed = subprocess.check_output([sys.executable, "-m", __name__], text=True, timeout=600)
    seconds, kibibytes = map(float, printed.split())
    work = "65,536 ranks: all-reduce, ring exchange, split"
    return [
        Figure("time for each rank at 16,384 ranks", many / few / 16, "x that at 1,024", 2.5),
        Figure(work, kibibytes / 2**20, "GiB", 2.0),
        Figure(work, seconds, "s"),
    ]


def whole_group() -> Figure:
    group, barrier = median_seconds(
        lambda: fakehccl.run(
            lambda comm: comm.group(range(comm.size)).close(), 16_384, engine="greenlet"
        ),
        lambda: fakehccl.run(Communicator.barrier, 16_384, engine="greenlet"),
        rounds=3,
    )
    return Figure("16,384 ranks make a group of all", group / barrier, "x a barrier", 2.0)


def measure() -> list[Figure]:
    return [*at_scale(), whole_group(), against_numpy(), *against_torch()]


if __name__ == "__main__":
    started = time.perf_counter()
    fakehccl.run(reduce_ring_and_split, 65_536, engine="greenlet")
    print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
