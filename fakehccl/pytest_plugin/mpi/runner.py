"""Runs a test's body on the first of the MPI processes, as many as its marker asks for."""

import os
import pickle
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from collectives._diagnostics.format import add_note
from collectives.mpi import codec
from collectives.registry import current_world, set_process_world
from fakehccl.adapters.registry import Host, check_device
from fakehccl.adapters.serving import serve_frameworks
from fakehccl.hccl.cluster import Cluster
from fakehccl.hccl.limits import limits_of
from fakehccl.hccl.state import place
from fakehccl.jobs.outcome import Blame, Failure, choose
from fakehccl.pytest_plugin import hypothesis
from fakehccl.pytest_plugin.body import Body
from fakehccl.pytest_plugin.marker import RankSpec
from fakehccl.pytest_plugin.mpi import comm_world
from fakehccl.pytest_plugin.mpi.processes import Processes
from fakehccl.pytest_plugin.mpi.reports import note_time, time_of
from fakehccl.runtime.compute_threads import one_compute_thread

__tracebackhide__ = True

_NEXT_EXAMPLE = "hypothesis's next example"


@codec.register
class _SearchEnded(NamedTuple):
    culprit: int | None
    """The process, other than the first, whose exception is the test's."""
    notes: list[str]


class MpiRunner:
    """Every process makes one of these for the test, even a process that it leaves idle."""

    def __init__(self, processes: Processes, item: pytest.Function, job: RankSpec) -> None:
        self._processes = processes
        self._cluster = Cluster.describe(job.size, None, job.chip, job.waived)
        self._serves_frameworks = job.engine == "process"
        self._device = check_device(job.device)
        self._members = processes.leading(job.size)
        self._shared_paths = _share_paths(processes, item)
        self._last_error: BaseException | None = None

    def run(self, body: Body) -> Any:
        if self._members is None:
            return None
        with (
            one_compute_thread(),
            self._processes.new_world(
                self._members, limits_of(self._cluster), self._cluster.waived
            ) as comm,
            pytest.MonkeyPatch.context() as patch,
            ExitStack() as stack,
        ):
            world, host = current_world(), Host("mpi", self._device)
            assert world is not None
            stack.enter_context(set_process_world(place(world.name, world.factory, self._cluster)))
            if comm.size < self._processes.size:
                stack.enter_context(comm_world.shrunk_to(self._members, comm))
            if self._serves_frameworks:  # as they are on process ranks
                stack.enter_context(serve_frameworks(host))
            try:
                returned = body.run(comm, patch, self._shared_paths)
                for callback in host.at_end:
                    callback()
            except BaseException as error:
                note_time(error)
                raise
            return returned

    def run_property(self, test: hypothesis.Property) -> None:
        if self._processes.rank == 0:
            self._lead_search(test)
        else:
            self._follow_search(test)

    def _lead_search(self, test: hypothesis.Property) -> None:
        """Only this process draws examples: separate searches would diverge after a failure."""
        ended = _SearchEnded(None, [])

        def run_everywhere(body: Body) -> None:
            self._processes.exchange(_NEXT_EXAMPLE, _pickle_example(test.drawn(body)))
            if (error := self._try_example(body)) is not None:
                raise error

        try:
            test.search(run_everywhere)
        except BaseException as error:
            if not hasattr(error, "fakehccl_rank"):
                raise
            ended = _SearchEnded(error.fakehccl_rank, getattr(error, "__notes__", []))
        finally:
            self._processes.exchange(_NEXT_EXAMPLE, ended)

    def _follow_search(self, test: hypothesis.Property) -> None:
        endings: list[_SearchEnded | BaseException] = []

        def follow() -> None:
            try:
                while isinstance(order := self._next_order(), bytes):
                    self._try_example(test.example(pickle.loads(order)))
                endings.append(order)
            except Exception as error:
                endings.append(error)

        hypothesis.within_an_example(follow)
        if isinstance(ended := endings[0], BaseException):
            raise ended
        if ended.culprit == self._processes.rank:
            assert self._last_error is not None  # hypothesis runs the smallest failing example last
            for note in ended.notes:
                add_note(self._last_error, note)
            raise self._last_error

    def _next_order(self) -> Any:
        return self._processes.exchange(_NEXT_EXAMPLE, None)[0]

    def _try_example(self, body: Body) -> BaseException | None:
        """Run one example. If any rank failed, return the exception for hypothesis to see."""
        own = None
        try:
            self.run(body)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            own = self._last_error = error
        rank, mine = self._processes.rank, None
        if own is not None:
            mine = time_of(own, 0), Failure.of(rank, own), hypothesis.is_rejection(own)
        ends = sorted(filter(None, self._processes.exchange("an example's end", mine)))
        if not ends:
            return None
        shown = choose([failure for _, failure, _ in ends])
        is_rejection = next(rejects for _, failure, rejects in ends if failure is shown)
        return own if shown.rank == rank else _stand_in(shown, is_rejection)


def _stand_in(failure: Failure, is_rejection: bool) -> BaseException:
    """An exception that has the same effect on hypothesis as the one on another rank."""
    from hypothesis.errors import UnsatisfiedAssumption

    rank, blame, summary = failure.rank, failure.blame, failure.summary
    if is_rejection:
        return UnsatisfiedAssumption(summary)
    kind = pytest.skip.Exception if blame in (Blame.SKIP, Blame.EXIT) else AssertionError
    error: BaseException = kind(f"rank {rank} {summary}")
    vars(error)["fakehccl_rank"] = rank
    return error


def _pickle_example(drawn: dict[str, Any]) -> bytes:
    from hypothesis.errors import InvalidArgument

    try:
        return pickle.dumps(drawn)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InvalidArgument(
            f"the example cannot be sent to the other MPI processes: {error}. Draw plain data"
        ) from error


def _share_paths(processes: Processes, item: pytest.Function) -> dict[int, Any]:
    """Use the first process's `tmp_path` on all, as emulated ranks share theirs."""
    factory: Any = item.funcargs.get("tmp_path_factory")
    own = {
        name: value
        for name, value in item.funcargs.items()
        if factory is not None
        and isinstance(value, os.PathLike)
        and Path(value).is_relative_to(factory.getbasetemp())
    }
    texts = {name: os.fspath(path) for name, path in own.items()}
    base = None if factory is None else str(factory.getbasetemp())
    first_base, first = processes.exchange(f"the paths of {item.nodeid}", (base, texts))[0]
    if first_base is None or not os.path.exists(first_base):  # another host, with a disk of its own
        return {}
    kinds: dict[str, Any] = {name: type(path) for name, path in own.items()}
    return {id(own[name]): kinds[name](first[name]) for name in own.keys() & first.keys()}
