"""A reduction is the left fold in rank order, in the input's dtype."""

import functools
import itertools
from typing import Any

import numpy as np

from collectives._calls.arrays import Array
from collectives.communicator import Communicator
from collectives.conformance.samples import DTYPES, expect, expect_equal, samples, uneven_sizes


def folded(parts: list[Array], op: str = "sum") -> Array:
    """Written apart from `collectives.fold`, so that the checks cover that too."""
    ufunc = {"prod": np.multiply, "max": np.maximum, "min": np.minimum}.get(op, np.add)
    with np.errstate(all="ignore"):
        total: Any = np.asarray(functools.reduce(ufunc, parts))
        if op == "avg":
            wide = total.astype(np.float32) if total.itemsize == 2 else total
            total = np.asarray(wide / wide.dtype.type(len(parts))).astype(total.dtype)
    return np.asarray(total)


def _ops_for(dtype: np.dtype[Any]) -> list[str]:
    if dtype.kind == "c":
        return ["sum", "avg"]
    return ["sum", "prod", "max", "min"] + ["avg"] * (dtype.kind not in "biu")


def check_all_reduce_takes_every_dtype_and_op(comm: Communicator) -> None:
    for dtype, shape in itertools.product(DTYPES, [(), (3, 67)]):
        parts = samples(comm.size, shape, dtype)
        for op in _ops_for(dtype):
            got = comm.all_reduce(parts[comm.rank], op)
            expect(got, folded(parts, op), f"all_reduce({dtype}{list(shape)}, {op!r})")


def check_reductions_fold_in_rank_order_at_every_length(comm: Communicator) -> None:
    for length in (0, 1, 5, 1000, 70_001, 600_011):
        parts = samples(comm.size, (length,))
        total, own = folded(parts), parts[comm.rank]
        expect(comm.all_reduce(own), total, f"all_reduce of length {length}")
        root = length % comm.size
        wanted = total if comm.rank == root else None
        expect(comm.reduce(own, root=root), wanted, f"reduce of length {length}")
        shares = np.array_split(total, comm.size)
        got = comm.reduce_scatter(own, sizes=[len(share) for share in shares])
        expect(got, shares[comm.rank], f"reduce_scatter of length {length}")
        expect(comm.all_reduce(own, out=own), total, f"all_reduce in place of length {length}")


def check_reduce_scatter_cuts_any_axis(comm: Communicator) -> None:
    parts = samples(comm.size, (3, 2 * comm.size))
    wanted = np.split(folded(parts, "avg"), comm.size, axis=1)[comm.rank]
    expect(comm.reduce_scatter(parts[comm.rank], "avg", axis=-1), wanted, "an even reduce_scatter")
    sizes = uneven_sizes(comm.size)
    parts = samples(comm.size, (2, sum(sizes), 3))
    wanted = np.split(folded(parts, "max"), np.cumsum(sizes), axis=1)[comm.rank]
    got = comm.reduce_scatter(parts[comm.rank], "max", axis=1, sizes=sizes)
    expect(got, wanted, "an uneven reduce_scatter")


def check_integers_wrap_and_float16_overflows(comm: Communicator) -> None:
    terms = [120, 100, *[0] * comm.size][: comm.size]
    for length in (1, 1000):  # some MPIs wrap at one length and saturate at the other
        got = comm.all_reduce(np.full(length, terms[comm.rank], np.int8))
        expect(got, np.full(length, -36 if comm.size > 1 else 120, np.int8), "int8 120 + 100")
    with np.errstate(all="raise"):
        got = comm.all_reduce(np.float16(60_000))
    expect(got, np.float16(np.inf if comm.size > 1 else 60_000), "a sum past float16's largest")


def check_nan_propagates(comm: Communicator) -> None:
    own = np.where(np.arange(comm.size + 1) == comm.rank, np.nan, 1.0)
    for op in ("sum", "prod", "max", "min", "avg"):
        got = np.isnan(comm.all_reduce(own, op)).tolist()
        expect_equal(got, [True] * comm.size + [False], f"isnan of all_reduce(op={op!r})")


def check_signed_zeros_do_not_depend_on_position(comm: Communicator) -> None:
    for dtype, op in itertools.product(("float32", "float64"), ("max", "min")):
        parts = [np.full(70_003, -0.0 if rank % 2 else 0.0, dtype) for rank in range(comm.size)]
        expect(comm.all_reduce(parts[comm.rank], op), folded(parts, op), f"{op} of signed zeros")
