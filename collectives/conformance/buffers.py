"""Memory order never matters, inputs never change, and results belong to their rank."""

import numpy as np

from collectives.communicator import Communicator
from collectives.conformance.reductions import folded
from collectives.conformance.samples import expect, expect_equal, samples


def check_strided_inputs(comm: Communicator) -> None:
    every_second = np.arange(2 * comm.size)[::2]
    expect(comm.scatter(every_second), [2 * comm.rank], "scatter of every second element")
    parts = samples(comm.size, (4, 6))
    own = parts[comm.rank]
    expect(comm.all_reduce(own[::-1, 1::2]), folded(parts)[::-1, 1::2], "a strided all_reduce")
    expect(comm.all_gather(own.T), np.concatenate([p.T for p in parts]), "a transposed all_gather")
    expect(comm.all_reduce(own.astype(own.dtype.newbyteorder())), folded(parts), "swapped bytes")


def check_fortran_order_meets_c_order(comm: Communicator) -> None:
    parts, rank = samples(comm.size, (30, 7)), comm.rank
    after, before = (rank + 1) % comm.size, (rank - 1) % comm.size
    got = comm.sendrecv(np.asfortranarray(parts[rank]), after, before, out=np.zeros((30, 7), "f4"))
    expect(got, parts[before], "Fortran order sent, C order received")
    got = comm.sendrecv(parts[rank], after, before, out=np.zeros((30, 7), "f4", order="F"))
    expect(got, parts[before], "C order sent, Fortran order received")


def check_out_may_be_a_column_of_the_input(comm: Communicator) -> None:
    for is_blocking in (True, False):
        parts = samples(comm.size, (5, 3))
        wanted, matrix = parts[comm.rank].copy(), parts[comm.rank]
        wanted[:, 1] = folded(parts)[:, 1]
        column = matrix[:, 1]
        if is_blocking:
            got = comm.all_reduce(column, out=column)
        else:
            got = comm.iall_reduce(column, out=column).wait()
        expect_equal(got is column, True, "`all_reduce(x, out=x) is x`")
        expect(matrix, wanted, "all_reduce of a column in place")


def check_out_may_overlap_the_input(comm: Communicator) -> None:
    rank, size = comm.rank, comm.size
    parts = samples(size, (size, 400))
    own = parts[rank].copy()
    expect(comm.broadcast(own, size - 1, out=own), parts[-1], "broadcast in place")
    own = parts[rank].copy()
    expect(comm.all_to_all(own, out=own), [part[rank] for part in parts], "all_to_all in place")
    own = parts[rank].copy()
    comm.sendrecv(own, (rank + 1) % size, (rank - 1) % size, out=own)
    expect(own, parts[rank - 1], "sendrecv in place")
    own = parts[rank].copy()
    comm.all_gather(own[rank : rank + 1], out=own)
    expect(own, [parts[peer][peer] for peer in range(size)], "all_gather of a row of out")
    own = parts[rank].ravel().copy()
    comm.all_reduce(own[:-1], out=own[1:])
    expect(own[1:], folded(parts).ravel()[:-1], "all_reduce into a shifted view")


def check_inputs_stay_and_results_are_private(comm: Communicator) -> None:
    parts = samples(comm.size, (comm.size, 40))
    own = parts[comm.rank].copy()
    own.flags.writeable = False
    for call, wanted in (
        (comm.all_reduce, folded(parts)),
        (comm.broadcast, parts[0]),
        (comm.all_gather, np.concatenate(parts)),
    ):
        result = call(own)
        if comm.rank == 0:
            result[...] = 0
        comm.barrier()
        expect(own, parts[comm.rank], f"the input, after {call.__name__},")
        if comm.rank != 0:
            expect(result, wanted, f"{call.__name__}, once rank 0 had cleared its own result,")
