"""`fakehccl.run`: its arguments, its schedules, and how failures come out."""

import gc
import itertools
import threading
import traceback
import tracemalloc

import greenlet
import numpy as np
import pytest

import collectives
import fakehccl
from collectives import DeadlockError, PeerLostError, UnsupportedError
from fakehccl.runtime.engines.greenlet import GreenletEngine
from fakehccl.runtime.scheduler import Scheduler

both_engines = pytest.mark.parametrize("engine", ["thread", "greenlet"])


def schedule(engine, seed):
    order = []

    def program(comm):
        for _ in range(3):
            order.append(comm.rank)
            comm.all_reduce(1)
        work = comm.isend(1, (comm.rank + 1) % comm.size)
        order.append(comm.rank)
        comm.recv((comm.rank - 1) % comm.size, like=1)
        work.wait()
        order.append(comm.rank)

    fakehccl.run(program, 4, engine=engine, seed=seed)
    return order


def test_without_a_seed_ranks_run_in_order():
    assert schedule("thread", None)[:12] == [0, 1, 2, 3] * 3


def test_a_seed_gives_one_schedule_on_both_engines():
    seeds = [None, 0, 1, -1, 2**80]
    threaded = [schedule("thread", seed) for seed in seeds]
    assert threaded == [schedule("greenlet", seed) for seed in seeds]
    assert threaded == [schedule("thread", seed) for seed in seeds]
    assert len(set(map(tuple, threaded))) == len(seeds)


@both_engines
def test_the_first_exception_comes_out_and_the_others_unwind(engine):
    seen, threads, original = [], threading.active_count(), KeyError("the cause")
    greenlets = []

    def program(comm):
        greenlets.append(greenlet.getcurrent())
        try:
            if comm.rank == 2:
                raise original
            comm.barrier()
        except PeerLostError as error:
            seen.append((comm.rank, error.ranks))
            raise

    with pytest.raises(KeyError) as caught:
        fakehccl.run(program, 4, engine=engine, seed=5)
    assert caught.value is original
    assert caught.value.__notes__ == ["Raised on rank 2 of 4, with seed=5."]
    assert traceback.extract_tb(original.__traceback__)[-1].line == "raise original"
    assert sorted(seen) == [(0, (2,)), (1, (2,)), (3, (2,))]
    assert threading.active_count() == threads
    assert engine == "thread" or all(each.dead for each in greenlets)


def test_an_exception_is_not_hidden_by_a_call_in_its_finally_block():
    def program(comm):
        try:
            assert comm.rank != 2, "the cause"
            comm.all_reduce(1)
        finally:
            comm.barrier()

    with pytest.raises(collectives.MismatchError) as caught:
        fakehccl.run(program, 3)
    assert "the cause" in str(caught.value.__context__)


@both_engines
def test_return_exceptions_keeps_each_outcome(engine):
    results = fakehccl.run(lambda comm: 6 // comm.rank, 3, engine=engine, return_exceptions=True)
    assert isinstance(results[0], ZeroDivisionError)
    assert results[1:] == [6, 3]


@both_engines
def test_runs_nest(engine):
    def outer(comm):
        inner = fakehccl.run(lambda c: int(collectives.init().all_reduce(1)), comm.rank + 2)
        return int(collectives.init().all_reduce(inner[0]))

    assert fakehccl.run(outer, 2, engine=engine) == [5, 5]


@both_engines
def test_a_thread_that_a_rank_starts_is_refused(engine):
    def program(comm):
        errors, work = [], comm.ibarrier()

        def attempt():
            for call in (comm.barrier, work.wait, collectives.init):
                try:
                    call()
                except UnsupportedError as error:
                    errors.append(str(error))

        thread = threading.Thread(target=attempt)
        thread.start()
        thread.join(30)
        work.wait()
        return ["rank's own thread" in error for error in errors]

    assert fakehccl.run(program, 2, engine=engine) == [[True] * 3] * 2


def test_a_communicator_serves_only_its_own_rank():
    shared = []

    def program(comm):
        shared.append(comm)
        shared[0].barrier()

    with pytest.raises(UnsupportedError, match="rank 1 used a communicator of rank 0"):
        fakehccl.run(program, 2)
    with pytest.raises(UnsupportedError, match="belongs to rank 0, which has ended"):
        shared[0].barrier()


def test_polling_for_what_never_comes_is_a_deadlock():
    def program(comm):
        if comm.rank == 0:
            work = comm.irecv(1, like=0)
            while not work.done():
                pass
            work.wait()

    with pytest.raises(DeadlockError, match="rank 0 waits for rank 1, which returned"):
        fakehccl.run(program, 2, engine="greenlet")


@pytest.mark.slow
def test_many_ranks_that_poll_between_pieces_of_work_are_no_deadlock():
    def program(comm):
        work = comm.irecv((comm.rank - 1) % comm.size, like=0)
        for _ in range(110):
            work.done()
        comm.send(comm.rank, (comm.rank + 1) % comm.size)
        return work.wait()

    assert fakehccl.run(program, 1024, engine="greenlet") == [1023, *range(1023)]


@pytest.mark.parametrize("is_blocking", [True, False])
@both_engines
def test_running_out_of_memory_inside_a_call_fails_every_rank(engine, is_blocking, monkeypatch):
    def exchange(*_):
        raise MemoryError("no room")

    def program(comm):
        return comm.all_reduce(1) if is_blocking else comm.iall_reduce(1).wait()

    monkeypatch.setattr("fakehccl.runtime.matching.exchange", exchange)
    outcomes = fakehccl.run(program, 3, engine=engine, return_exceptions=True)
    assert [type(error) for error in outcomes] == [PeerLostError, PeerLostError, MemoryError]
    assert "raised MemoryError: no room" in str(outcomes[0])


def raise_in_call(monkeypatch, owner, method, number):
    """Make one call of a method raise, as the handler of a signal could."""
    original, calls = getattr(owner, method), itertools.count(1)

    def interrupted(*args):
        if next(calls) == number:
            raise TimeoutError("alarm")
        return original(*args)

    monkeypatch.setattr(owner, method, interrupted)


@pytest.mark.timeout(10)
def test_a_signal_that_fails_a_greenlet_about_to_wait_does_not_hang_the_run(monkeypatch):
    raise_in_call(monkeypatch, GreenletEngine, "suspend", 2)
    outcomes = fakehccl.run(lambda c: c.all_reduce(1), 3, engine="greenlet", return_exceptions=True)
    assert [type(error) for error in outcomes] == [PeerLostError, TimeoutError, PeerLostError]


@pytest.mark.timeout(10)
def test_a_signal_between_two_greenlets_ends_the_run_and_no_rank_can_catch_it(monkeypatch):
    ends = []

    def program(comm):
        try:
            comm.all_reduce(1)
        except TimeoutError:
            ends.append("caught")
        finally:
            ends.append(comm.rank)

    raise_in_call(monkeypatch, Scheduler, "_advance", 3)
    with pytest.raises(TimeoutError, match=r"alarm\nThe ranks were here:"):
        fakehccl.run(program, 3, engine="greenlet")
    assert ends == [0, 1]


def test_lost_ranks_are_those_known_when_the_error_was_raised():
    def program(comm):
        if comm.rank == 2:
            raise OSError
        try:
            comm.barrier()
        except PeerLostError as error:
            if comm.rank == 1:
                raise OSError from None
            return error

    outcomes = fakehccl.run(program, 4, return_exceptions=True)
    assert (outcomes[3].ranks, outcomes[0].ranks) == ((2,), (2,))
    assert [type(outcomes[rank]) for rank in (1, 2)] == [OSError, OSError]


def fail_on_every_other_rank(comm):
    assert comm.rank % 2
    comm.barrier()


@pytest.mark.slow
@pytest.mark.parametrize(
    "program", [fail_on_every_other_rank, lambda comm: comm.group(range(comm.size))]
)
def test_memory_for_each_rank_does_not_grow_with_the_size(program):
    def peak_for_each_rank(size):
        tracemalloc.start()
        try:
            fakehccl.run(program, size, engine="greenlet", return_exceptions=True)
            return tracemalloc.get_traced_memory()[1] / size
        finally:
            tracemalloc.stop()

    peak_for_each_rank(2)  # imports and caches
    assert peak_for_each_rank(2048) < 1.2 * peak_for_each_rank(256)


@pytest.mark.slow
def test_memory_does_not_grow_with_calls():
    def program(comm):
        used = []
        for _ in range(2):
            for step in range(300):
                comm.iall_reduce(np.ones(4)).wait()
                comm.sendrecv(1, 1 - comm.rank, 1 - comm.rank, tag=step + 300 * len(used))
                comm.group([1, 0])
                comm.split(0)
            collectives._calls.plans._remembered.clear()  # bounded, but not yet full
            comm.barrier()
            gc.collect()
            used.append(tracemalloc.get_traced_memory()[0])
        return used[1] - used[0]

    tracemalloc.start()
    try:
        assert fakehccl.run(program, 2, engine="greenlet")[0] < 10_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"size": None}, (TypeError, ValueError), "size"),
        ({"size": 0}, ValueError, "size=0"),
        ({"size": 2.0}, TypeError, "size=2.0"),
        ({"size": 4097}, ValueError, "4,096 threads; use engine='greenlet'"),
        ({"size": 10**9, "engine": "greenlet"}, ValueError, "262,144"),
        ({"engine": "fiber"}, ValueError, "engine='fiber' is unknown; use 'thread' or"),
        ({"seed": "1"}, TypeError, "seed='1'"),
        ({"args": np.ones(2)}, TypeError, r"args is a ndarray.*args=\(x,\)"),
        ({"fn": 3}, TypeError, "fn=3 cannot be called"),
        ({"faults": [fakehccl.Crash(2, 0)]}, ValueError, "names no rank.*use 0 to 1"),
        ({"faults": [(0, 0)]}, TypeError, "pass fakehccl.Crash or fakehccl.Corrupt"),
    ],
)
def test_bad_option_is_refused(options, error, words):
    with pytest.raises(error, match=words):
        fakehccl.run(**{"fn": print, "size": 2, **options})
