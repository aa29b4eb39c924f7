"""A user's tests that end in every way but success. test_outcomes.py runs them."""

import contextlib
import sys
import unittest
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import collectives
from collectives.sharding import Mesh

pytestmark = pytest.mark.ranks(3)


def test_assert(comm):
    print(f"hello from {comm.rank}")
    values = [comm.rank, 7]
    if comm.rank == 2:
        assert values == [2, 8]
    comm.all_reduce(np.ones(3))


def test_after_a_failure(comm):
    assert comm.all_reduce(np.full(3, 2.0)).tolist() == [6, 6, 6]


def test_all_fail(comm):
    with contextlib.suppress(collectives.CollectiveError):
        if comm.rank:  # the first to fail is shown, so rank 0 must be the first on MPI too
            comm.recv(0, like=0)
    raise ValueError("odd" if comm.rank == 1 else "even")


def test_wrapped_peer_error(comm):
    if comm.rank == 2:
        raise KeyError("the cause")
    try:
        comm.barrier()
    except RuntimeError as error:
        raise OSError("a framework's wrapper") from error


def test_call_in_finally(comm):
    try:
        assert comm.rank != 2
        comm.all_reduce(1)
    finally:
        comm.barrier()


def test_mismatch(comm):
    comm.all_reduce(np.ones(5 if comm.rank == 1 else 4))


def test_deadlock(comm):
    comm.recv((comm.rank + 1) % 3, like=np.ones(1))


def test_leak(comm):
    comm.ibarrier()


def test_library_error(comm):
    Mesh((0, 2))


def test_exit(comm):
    if comm.rank == 1:
        sys.exit(0)
    comm.barrier()


def test_raises_nothing(comm):
    with pytest.raises(ValueError, match="rank"):  # noqa: PT012
        if comm.rank != 1:
            raise ValueError("rank")


def test_warns_on_one_only(comm):
    with pytest.warns(UserWarning, match="mine"):  # noqa: PT031
        comm.barrier()
        if comm.rank != 1:
            warnings.warn("mine", stacklevel=1)
        comm.barrier()


def test_warning_is_reported(comm):
    if comm.rank == 2:
        warnings.warn("only the last rank says this", stacklevel=1)


def test_skip(comm):
    if comm.rank == 1:
        pytest.skip("not today")
    comm.barrier()


def test_skip_hides_no_failure(comm):
    if comm.rank == 0:
        pytest.skip("not today")
    assert comm.rank != 2


@pytest.mark.xfail(raises=ZeroDivisionError, strict=True, reason="known")
def test_xfail_marker(comm):
    comm.all_reduce(1 / (comm.rank - 1))


@pytest.mark.xfail(strict=True, reason="known")
def test_xfail_that_passes(comm):
    comm.barrier()


def test_xfail_call(comm):
    if comm.rank == 2:
        pytest.xfail("known")
    comm.barrier()


@pytest.fixture
def closing_barrier(comm):
    yield
    comm.barrier()


def test_teardown_hides_no_failure(comm, closing_barrier):
    assert comm.rank != 2
    comm.all_reduce(1)


@pytest.fixture
def broken_setup(comm):
    assert comm.rank != 1, "in setup"


def test_rank_fixture_fails(comm, broken_setup):
    comm.barrier()


@pytest.fixture
def broken_teardown(comm):
    yield
    assert comm.rank != 1, "in teardown"


def test_rank_teardown_fails(broken_teardown):
    pass


@pytest.fixture(scope="module")
def long_lived(comm):
    return comm.rank


def test_wide_fixture(long_lived):
    pass


@settings(deadline=None, database=None, derandomize=True)
@given(n=st.integers(0, 1000))
def test_property(comm, n):
    if comm.rank == 2:
        assert n < 10
    comm.barrier()


@settings(deadline=None, database=None)
@given(n=st.integers())
def test_property_skips(comm, n):
    if comm.rank == 1:
        pytest.skip("no example suits")
    comm.barrier()


@given(data=st.data())
def test_lazy_draws(comm, data):
    data.draw(st.integers())


@given(function=st.functions(returns=st.integers()))
def test_drawn_function(comm, function):
    function()


@pytest.mark.ranks(2, chip="910")
def test_chip(comm):
    comm.all_reduce(np.ones(2, np.float64))


@pytest.mark.ranks(2)
async def test_async(comm):
    pass


@pytest.mark.skip(reason="later")
async def test_skipped_async(comm):
    pass


@pytest.mark.ranks(2, 3)
class TestOldStyle(unittest.TestCase):
    def test_unittest(self):
        self.assertLess(collectives.init().rank, 2)  # noqa: PT009


@pytest.mark.ranks(1, 2, 4, 5)
def test_last(comm):
    assert comm.all_reduce(comm.rank + 1) == comm.size * (comm.size + 1) // 2
