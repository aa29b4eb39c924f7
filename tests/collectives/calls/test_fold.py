"""`fold` reduces in rank order, and ignores numpy's error state on any thread."""

import functools
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import collectives
import fakehccl


def overflow_and_nan(op):
    parts = [np.tile(np.float32([3e38, infinity]), 50_000) for infinity in (np.inf, -np.inf, 1)]
    out = np.empty_like(parts[0])
    with np.errstate(all="raise"):
        collectives.fold(parts, op, out)
        with pytest.raises(FloatingPointError):
            parts[0] + parts[1]
    return out[-2:]


def test_overflow_and_nan_raise_nothing_in_threads_that_fold_at_once():
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(overflow_and_nan, ["sum", "avg"] * 20))
    np.testing.assert_array_equal(results, [[np.inf, np.nan]] * 40)


def test_an_unknown_op_is_named():
    with pytest.raises(ValueError, match=r"op='mean' is not a reduction.*'avg'"):
        collectives.fold([np.ones(1)] * 2, "mean", np.empty(1))


@pytest.mark.parametrize(
    "dtype", ["?", "i1", "u2", "i8", "f2", "f4", "f8", "g", "c8", "c16", ml_dtypes.bfloat16]
)
@pytest.mark.parametrize("length", [0, 1, 32, 33])
def test_many_short_arrays_are_added_in_rank_order(dtype, length):
    real, imaginary = np.random.default_rng(0).uniform(0, 100, (2, 40, length))
    parts = (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)
    expected = functools.reduce(np.add, parts)
    for result in fakehccl.run(lambda c: c.all_reduce(parts[c.rank]), 40, engine="greenlet"):
        np.testing.assert_array_equal(result, expected, strict=True)


def test_a_sum_that_overflows_on_many_ranks_raises_nothing():
    with np.errstate(all="raise"):
        results = fakehccl.run(lambda c: c.all_reduce(np.float32(3e38)), 40, engine="greenlet")
    assert results == [np.inf] * 40
