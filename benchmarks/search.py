"""How long a search takes: a task farm of 3 workers and 6 tasks, in both buffering modes."""

import time
from collections.abc import Iterator

import fakehccl
from benchmarks.figure import Figure


def farm(_: object) -> None:
    from mpi4py import MPI

    comm, status, tasks = MPI.COMM_WORLD, MPI.Status(), list(range(6))
    if comm.rank:
        while (task := comm.recv(source=0)) is not None:
            comm.send(task, 0)
        return
    for worker in range(1, comm.size):
        comm.send(tasks.pop(), worker)
    for _ in range(6):
        comm.recv(status=status)
        comm.send(tasks.pop() if tasks else None, status.source)


def measure() -> Iterator[Figure]:
    for engine, target in (("thread", 30), ("process", None)):
        started = time.perf_counter()
        fakehccl.run(farm, 4, engine=engine, explore=True)
        seconds = time.perf_counter() - started
        yield Figure(f"searching a farm's 324 runs on {engine} ranks", seconds, "s", target)
