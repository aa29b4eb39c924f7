"""`fakehccl.run`: a function on every rank of an emulated world."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from collectives import Communicator, Trace
from fakehccl.emulation.choice import default_engine, module_of
from fakehccl.emulation.results import Results
from fakehccl.emulation.settings import RunSettings, check_program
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
    explore: bool | int = False,
    replay: str | None = None,
) -> list[Any]:
    """Call `fn(comm, *args)` on emulated ranks, and give the results in rank order.

    Args:
        fn: What each rank runs. It takes the rank's `Communicator`.
        size: The number of ranks. A `rank_table` may give it instead.
        args: Further arguments, of which each rank gets its own copy.
        engine: "thread", "greenlet" (quicker, but ranks share more) or "process" (they share
            nothing, so results must pickle). By default, processes if the module of `fn` has
            imported mpi4py, a framework's distributed package or our adapter, and else threads.
        seed: Shuffles the order in which ranks run, the same way each time.
        trace: Records every call.
        rank_table: The servers and devices, as a `RankTable` or a path.
        chip: Refuse what this Ascend chip would.
        faults: `Crash` and `Corrupt` faults to inject.
        return_exceptions: Put each failed rank's exception in the place of its result. Otherwise
            the exception that explains the failure is raised.
        waive: The name of a check to switch off, such as "files", or several.
        device: "cuda" or "npu": pretend to have such devices. The ranks are then processes.
        explore: Run once for each order in which MPI messages can match, and give the first run's
            results. A number is the most runs; True means 1,000.
        replay: A token that a failed search has given, to repeat that run.

    >>> fakehccl.run(lambda comm: int(comm.all_reduce(comm.rank)), 3)
    [3, 3, 3]

    A program that would hang on hardware raises at once:

    >>> def both_send(comm):
    ...     comm.send(np.ones(2), 1 - comm.rank)
    >>> fakehccl.run(both_send, 2)
    Traceback (most recent call last):
    collectives.errors.DeadlockError: ranks 0 and 1 wait for each other...
    """
    check_program(fn, args)
    settings = RunSettings(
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
    if explore is False and replay is None:
        results = _run_once(settings, fn, args)
        return results.values_and_errors() if return_exceptions else results.values_or_raise()
    if explore and (trace is not None or settings.injector or return_exceptions):
        raise ValueError("trace, faults and return_exceptions are for one run; leave out explore")
    from fakehccl.search.driver import explore_function
    from fakehccl.search.explorer import Search

    only_buffered = "buffering" in settings.cluster.waived
    finish = Results.values_and_errors if return_exceptions else Results.values_or_raise
    return explore_function(
        Search(explore, replay, only_buffered=only_buffered, seed=settings.seed),
        lambda: finish(_run_once(settings, fn, args)),
        "replay={!r}",
        lambda text: print(f"fakehccl: {text}", file=sys.stderr),
    )


def _run_once(settings: RunSettings, fn: Callable[..., Any], args: Sequence[Any]) -> Results:
    if settings.engine == "process":
        from fakehccl.emulation.processes import run_on_processes

        own_module = filter(None, [module_of(fn)])
        return run_on_processes(settings, partial(_call, fn, args), own_module)
    program = (lambda comm: fn(comm, *copy.deepcopy(args))) if args else fn
    return run_in_this_process(settings, program)


def _call(fn: Callable[..., Any], args: Sequence[Any], comm: Communicator) -> Any:
    return fn(comm, *args)
