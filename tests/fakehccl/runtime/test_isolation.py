"""What each emulated rank has to itself, and what the caller gets back."""

import contextvars
import os
import random

import numpy as np
import pytest
import threadpoolctl

import fakehccl
from fakehccl.runtime.compute_threads import THREAD_COUNT_VARIABLES

both_engines = pytest.mark.parametrize("engine", ["thread", "greenlet"])


@both_engines
def test_each_rank_gets_a_deep_copy_of_args(engine):
    def program(comm, data):
        data["values"] += comm.rank
        comm.barrier()
        return data["values"].tolist()

    data = {"values": np.zeros(1)}
    assert fakehccl.run(program, 3, args=(data,), engine=engine) == [[0], [1], [2]]
    assert data["values"] == 0


def draw(count, between):
    values = []
    for _ in range(count):
        # An odd number of Gaussians leaves one cached, outside the bit generator.
        values += [random.random(), random.gauss(), np.random.randn()]
        between()
    return values


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("reseeds", [False, True])
def test_global_generators_are_each_ranks_own(seed, reseeds):
    def start(number):
        random.seed(number)
        np.random.seed(number)

    def program(comm):
        if reseeds:
            start(comm.rank)
        return draw(5, comm.barrier)

    expected = []
    for rank in range(3):
        start(rank if reseeds else 99)
        expected.append(draw(5, lambda: None))
    start(99)
    callers = draw(1, lambda: None)

    start(99)
    assert fakehccl.run(program, 3, seed=seed) == expected
    assert draw(1, lambda: None) == callers


def test_a_rank_may_replace_numpys_bit_generator():
    def program(comm):
        if comm.rank == 0:
            np.random.set_bit_generator(np.random.PCG64(1))
        comm.barrier()
        return type(np.random.get_bit_generator()).__name__

    assert fakehccl.run(program, 2) == ["PCG64", "MT19937"]
    assert isinstance(np.random.get_bit_generator(), np.random.MT19937)


@both_engines
def test_context_variables_and_errstate_start_from_the_callers(engine):
    variable = contextvars.ContextVar("variable")
    variable.set("caller")

    def program(comm):
        inherited = variable.get(), np.geterr()["over"]
        variable.set(comm.rank)
        comm.barrier()
        np.seterr(over="ignore")
        return *inherited, variable.get()

    with np.errstate(over="raise"):
        results = fakehccl.run(program, 2, engine=engine)
        assert (variable.get(), np.geterr()["over"]) == ("caller", "raise")
    assert results == [("caller", "raise", 0), ("caller", "raise", 1)]


def blas_threads(comm=None):
    pools = threadpoolctl.threadpool_info()
    return {pool["num_threads"] for pool in pools if pool["user_api"] == "blas"}


@both_engines
def test_ranks_have_one_compute_thread_unless_the_user_chose(engine, monkeypatch):
    for name in THREAD_COUNT_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    with threadpoolctl.threadpool_limits(2):
        assert fakehccl.run(blas_threads, 2, engine=engine) == [{1}, {1}]
        assert blas_threads() == {2}
        monkeypatch.setenv("OMP_NUM_THREADS", "2")
        assert fakehccl.run(blas_threads, 2, engine=engine) == [{2}, {2}]


on_linux = pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")


@on_linux
def test_switching_threads_leaves_each_rank_its_own_affinity():
    cores, policy = os.sched_getaffinity(0), os.sched_getscheduler(0)

    def program(comm):
        if comm.rank == 1:
            os.sched_setaffinity(0, [max(cores)])
        seen = []
        for _ in range(30):  # enough for both ways of waking a thread to be tried
            comm.barrier()
            seen.append(os.sched_getaffinity(0))
        return seen

    assert fakehccl.run(program, 3) == [[cores] * 30, [{max(cores)}] * 30, [cores] * 30]
    assert (os.sched_getaffinity(0), os.sched_getscheduler(0)) == (cores, policy)


@on_linux
def test_threads_run_where_the_system_refuses_scheduling_hints(monkeypatch):
    def refuse(*args):
        raise PermissionError

    monkeypatch.setattr(os, "sched_setaffinity", refuse)
    monkeypatch.setattr(os, "sched_setscheduler", refuse)
    assert fakehccl.run(lambda comm: [int(comm.all_reduce(1)) for _ in "ab"], 3) == [[3, 3]] * 3
