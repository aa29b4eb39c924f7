"""`fakehccl.run`: a function on every rank of an emulated world."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from collectives import Communicator, Trace
from fakehccl.emulation.choice import default_engine, module_of
from fakehccl.emulation.settings import Settings, check_program
from fakehccl.emulation.threads import run_in_this_process
from fakehccl.faults import Fault
from fakehccl.hccl.cluster import TableLike

__tracebackhide__ = True


def run(
    fn: Callable[..., Any],
    size: int | None = None,
    *,
    args: Sequence[Any] = (),
    engine: str | None = None,
    seed: int | None = None,
    trace: Trace | None = None,
    rank_table: TableLike | None = None,
    chip: str | None = None,
    faults: Iterable[Fault] = (),
    return_exceptions: bool = False,
    waive: str | Iterable[str] = (),
    device: str | None = None,
) -> list[Any]:
    """Call `fn(comm, *args)` on emulated ranks, and give the results in rank order.

    >>> fakehccl.run(lambda comm: int(comm.all_reduce(comm.rank)), 3)
    [3, 3, 3]

    Args:
        fn: what each rank runs. It takes the rank's `Communicator`.
        size: the number of ranks. A `rank_table` may give it instead.
        args: further arguments, of which each rank gets its own copy.
        engine: "thread", "greenlet" (quicker, but ranks share more) or "process" (they share
            nothing, so results must pickle). By default, processes if the module of `fn` has
            imported a framework's distributed package or our adapter for it, and else threads.
        seed: shuffles the order in which ranks run, the same way each time.
        trace: records every call.
        rank_table: the servers and devices, as a `RankTable` or a path.
        chip: refuse what this Ascend chip would.
        faults: `Crash` and `Corrupt` faults to inject.
        return_exceptions: put each failed rank's exception in the place of its result. Otherwise
            the exception that explains the failure is raised.
        waive: the name of a check to switch off, such as "files", or several.
        device: "cuda" or "npu": pretend to have such devices. The ranks are then processes.
    """
    check_program(fn, args)
    settings = Settings(
        size,
        engine=("process" if device else default_engine(fn)) if engine is None else engine,
        seed=seed,
        trace=trace,
        rank_table=rank_table,
        chip=chip,
        faults=faults,
        waive=waive,
        device=device,
    )
    if settings.engine == "process":
        from fakehccl.emulation.processes import run_on_processes

        own_module = filter(None, [module_of(fn)])
        results = run_on_processes(settings, partial(_call, fn, args), own_module)
    else:
        results = run_in_this_process(settings, lambda comm: fn(comm, *copy.deepcopy(args)))
    return results.values_and_errors() if return_exceptions else results.values_or_raise()


def _call(fn: Callable[..., Any], args: Sequence[Any], comm: Communicator) -> Any:
    return fn(comm, *args)
