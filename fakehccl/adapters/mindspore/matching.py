"""Compiles every rank in turn, and then matches their calls.

Each rank is a dry run in this process, so memory does not grow with the number of ranks. What
it starts and waits for is noted in order. The notes are then replayed on emulated ranks, which
diagnose them like any program. No data moves, so the size of a model costs nothing here.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from collectives import Communicator, Trace, Work
from collectives._calls import access
from collectives._calls.buffers import Step
from collectives._calls.hooks import CallEvent
from collectives._checks.waivers import Waive
from collectives._diagnostics.format import add_note
from collectives.call import Call
from fakehccl._dry_run import DryRun, dry_run
from fakehccl._run import run
from fakehccl.adapters.mindspore.swapping import swap_in
from fakehccl.emulation.settings import as_cluster, check_program
from fakehccl.hccl import manage
from fakehccl.hccl.cluster import TableLike

__tracebackhide__ = True


def compile_ranks(
    fn: Callable[..., Any],
    size: int | None = None,
    *,
    args: Sequence[Any] = (),
    trace: Trace | None = None,
    rank_table: TableLike | None = None,
    chip: str | None = None,
    waive: Waive = (),
) -> list[DryRun]:
    """Dry-run `fn(comm, *args)` as each of `size` ranks, with the compiler, and match their calls.

    `fn` builds a network, and compiles or trains it. Calls that do not fit together raise
    `MismatchError`, `DeadlockError` or `PeerLostError`. `trace`, `rank_table`, `chip` and `waive`
    are as for `fakehccl.run`. Each rank's item in the result has `fn`'s `result`, and the `calls`.

    >>> import mindspore as ms
    >>> from fakehccl.adapters.mindspore import compile_ranks
    >>> class Net(ms.nn.Cell):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.matmul = ms.ops.MatMul().shard(((1, 2), (2, 1)))
    ...     def construct(self, x):
    ...         return self.matmul(x, x)
    >>> def build(comm):
    ...     ms.set_auto_parallel_context(
    ...         parallel_mode="semi_auto_parallel", device_num=2, global_rank=comm.rank,
    ...         dataset_strategy="full_batch",
    ...     )
    ...     Net().compile(ms.Tensor(np.ones((4, 4), np.float32)))
    >>> first, second = compile_ranks(build, 2, chip="910B")
    >>> print(*[call for call in second.calls if call.kind != "group"])
    all_reduce(float32[4, 4], op=sum)
    """
    check_program(fn, args)
    cluster = as_cluster(size, rank_table, chip, waive)
    size, waived = cluster.size, cluster.waived
    logs = [_Log() for _ in range(size)]

    def record(comm: Communicator, *args: object) -> Any:
        log, world = logs[comm.rank], manage.get_communicator()
        try:
            with access.watching(comm, log), access.watching(world, log):
                return fn(comm, *args)
        except Exception as error:
            add_note(error, f"raised while compiling rank {comm.rank} of {size}")
            raise

    with swap_in(compiler=True):
        runs = [
            dry_run(record, size, rank, args=args, rank_table=rank_table, chip=chip, waive=waived)
            for rank in range(size)
        ]
    run(lambda comm: logs[comm.rank].replay(comm), size, engine="greenlet", trace=trace)
    return runs


def _without_data(call: Call) -> Step:
    """Backends match a call by its description, so its buffers may be empty."""
    data, buffer = np.empty((2, 0), call.dtype or np.uint8)
    return call, data, buffer, None, None


class _Log:
    """One rank's calls. Each is listed twice: where it starts, and where it is waited for."""

    def __init__(self) -> None:
        self._events: list[CallEvent] = []

    def _notice(self, event: CallEvent) -> None:
        self._events.append(event)
        event.on_end = self._events.append

    def replay(self, world: Communicator) -> None:
        groups = {0: world}
        started: dict[CallEvent, Work[Any]] = {}
        for event in self._events:
            comm = groups[event.group]
            if event.created is not None:
                if event.created[0] not in groups:
                    groups[event.created[0]] = comm.group(event.call.members or ())
            elif event in started:
                started.pop(event).wait()
            elif not event.failed:
                dispatcher = comm._dispatcher
                again = dispatcher.announce(
                    event.call, is_blocking=event.is_blocking, halves=event.halves
                )
                steps = [_without_data(step) for step in event.steps]
                started[event] = dispatcher.start_steps(steps, again)
