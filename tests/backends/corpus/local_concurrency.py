"""A rank that races with its own calls."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from collectives import BufferModifiedError
from tests.backends.corpus.verdicts import ALL, passes, raises


@raises(BufferModifiedError, [0], "input", "before wait()", shows={0: "send("})
def isend_overwrite_wait(comm):
    x = np.arange(3.0)
    if comm.rank == 0:
        work = comm.isend(x, 1)  # <- 0
        x[:] = 0
        work.wait()
    elif comm.rank == 1:
        assert comm.recv(0, like=x).tolist() == [0, 1, 2]


@passes
def isend_of_a_copy(comm):
    x = np.arange(3.0)
    work = comm.isend(x.copy(), comm.rank ^ 1)
    x[:] = 0
    assert comm.recv(comm.rank ^ 1, like=x).tolist() == [0, 1, 2]
    work.wait()


@raises(BufferModifiedError, [2], "input")
def one_element_of_a_large_input_changes(comm):
    x = np.zeros((300, 400), np.float32)
    work = comm.iall_reduce(x.T)  # <- 2
    if comm.rank == 2:
        x[171, 233] = -0.0
    work.wait()


@passes
def the_neighbours_of_an_input_change(comm):
    matrix = np.arange(6).reshape(3, 2)
    work = comm.iall_reduce(matrix[:, 0], out=matrix[:, 0])
    matrix[:, 1] = -1
    work.wait()
    assert matrix.tolist() == [[0, -1], [8, -1], [16, -1]]


@passes
def an_input_with_nan_is_read_and_sent_twice(comm):
    x = np.array([np.nan, comm.rank])
    total, largest = comm.iall_reduce(x), comm.iall_reduce(x, "max")
    assert x[1] == comm.rank
    assert (total.wait()[1], largest.wait()[1]) == (6, 3)


@raises(BufferModifiedError, ALL, "input")
def one_buffer_refilled_for_each_isend(comm):
    buffer, works = np.empty(2), []
    for step in range(2):
        buffer[:] = step
        works.append(comm.isend(buffer, comm.rank ^ 1))  # <- 0 1 2 3
        comm.recv(comm.rank ^ 1, like=buffer)
    comm.barrier()
    for work in works:
        work.wait()


@raises(BufferModifiedError, [1], "the out of", shows={1: "all_gather("})
def out_cleared_before_wait(comm):
    out = np.empty(4)
    work = comm.iall_gather(1.0, out=out)  # <- 1
    if comm.rank == 1:
        out[:] = 0
    work.wait()


@raises(BufferModifiedError, [0], "share memory", shows={0: "from rank 2"})
def two_irecvs_into_one_buffer(comm):
    if comm.rank == 0:
        out = np.empty(2)
        first = comm.irecv(1, out=out)  # <- 0
        second = comm.irecv(2, out=out)  # <- 0
        first.wait()
        second.wait()


@raises(BufferModifiedError, [0], "input is the out of a pending call", shows={0: "to rank 2"})
def forwarding_a_message_before_it_has_arrived(comm):
    if comm.rank == 0:
        out = np.empty(4)
        work = comm.irecv(1, out=out)  # <- 0
        comm.send(out[::2], 2)  # <- 0
        work.wait()


@passes
def one_input_for_several_pending_calls(comm):
    x, outs = np.ones(2), np.empty((2, 2))
    works = [comm.iall_reduce(x, out=out) for out in outs]
    # Only the root's values are read.
    assert comm.broadcast(outs[0] if comm.rank else x).tolist() == [1, 1]
    assert [work.wait().tolist() for work in works] == [[4, 4]] * 2


@passes
def two_irecvs_into_interleaved_halves(comm):
    if comm.rank == 0:
        out = np.empty(4, np.int64)
        for work in [comm.irecv(1, out=out[::2]), comm.irecv(2, out=out[1::2])]:
            work.wait()
        assert out.tolist() == [1, 2, 1, 2]
    elif comm.rank < 3:
        comm.send(np.full(2, comm.rank), 0)


@raises(BufferModifiedError, ALL, "input")
def receive_into_the_buffer_being_sent(comm):
    x = np.full(2, comm.rank)
    work = comm.isend(x, (comm.rank + 1) % 4)  # <- 0 1 2 3
    comm.recv((comm.rank - 1) % 4, out=x)
    work.wait()


@passes
def all_reduce_in_place(comm):
    for length in (3, 1000, 150_001):
        x = np.arange(length) * 10**comm.rank
        comm.all_reduce(x, out=x)
        assert (x == np.arange(length) * 1111).all()


@passes
def sendrecv_in_place(comm):
    x = np.full(100_000, comm.rank)
    comm.sendrecv(x, (comm.rank + 1) % 4, (comm.rank - 1) % 4, out=x)
    assert (x == (comm.rank - 1) % 4).all()


@raises(BufferModifiedError, ALL, "input")
def second_non_blocking_call_reads_the_out_of_the_first(comm):
    part = np.empty(1)
    scattering = comm.ireduce_scatter(np.ones(4), out=part)  # <- 0 1 2 3
    gathering = comm.iall_gather(part)  # <- 0 1 2 3
    scattering.wait()
    gathering.wait()


@passes
def out_read_early_holds_neither_the_old_nor_the_new_values(comm):
    for dtype in (np.float32, np.int8, np.uint64, np.complex64):
        out, sent = np.arange(3).astype(dtype), np.arange(3, 6).astype(dtype)
        work = comm.irecv(comm.rank ^ 1, out=out)
        comm.send(sent, comm.rank ^ 1)
        comm.barrier()
        assert not np.isin(out, range(6)).any()
        assert work.wait().tolist() == [3, 4, 5]


@passes
def template_changes_off_the_root(comm):
    x = np.full(2, comm.rank)
    work = comm.ibroadcast(x, root=3)
    if comm.rank != 3:
        x[:] = -1
    assert work.wait().tolist() == [3, 3]


@passes
def arithmetic_in_another_thread(comm):
    with ThreadPoolExecutor(1) as pool:
        assert comm.all_reduce(pool.submit(np.square, comm.rank).result()) == 14
