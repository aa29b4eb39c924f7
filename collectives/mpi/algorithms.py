"""Moves the data of calls that are known to match. MPI carries bytes, and we do the arithmetic.

MPI's own reductions choose their order by the library, the size and the number of ranks, so their
floating-point results differ from emulated ranks'. Some also saturate narrow integers, or lack
16-bit floats. So every element's terms are brought to one rank, which applies `fold` in rank order.
Only `ordered=False` lets MPI reduce, and then only the types for which nothing else differs.

For a short array every rank gathers all the terms, which takes one round. For a long one each rank
reduces a share of the elements, and then the shares are exchanged. That moves the same number of
bytes as a ring does, but keeps the order.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from collectives._calls.arguments import LARGEST_TAG
from collectives._calls.arrays import Array
from collectives._calls.buffers import cut
from collectives._calls.reduction import Combine, divide, fold, fold_of_two
from collectives.call import Call
from collectives.errors import UnsupportedError
from collectives.mpi.lanes import Phases

# Users' messages keep their tags. Receivers' replies come next, then one for the data of all
# collectives, and one for their headers.
REPLY_TAGS = LARGEST_TAG + 1
COLLECTIVE_TAG = 2 * REPLY_TAGS
HEADER_TAG = COLLECTIVE_TAG + 1

LONGEST_MESSAGE = 1 << 30  # Open MPI refuses counts of 2**31 and more

# Up to this many bytes from all ranks together, each rank folds everything, to save a phase.
_MOST_BYTES_FOLDED_BY_ALL = 1 << 18
# A large reduction takes this much at a time, which bounds its scratch space and stays in cache.
# Smaller rounds make ranks wait for each other more often, which is slow if they share cores.
_BYTES_A_ROUND = 1 << 21
_FEWEST_BYTES_A_MESSAGE, _MOST_BYTES_A_MESSAGE = 1 << 15, 1 << 19

Algorithm = Callable[[Any, Any], Phases]
"""Gives the phases of a collective, from `data` and `out` as `Backend.start` gets them."""

_ByRank = Sequence[Array | None]
_NOTHING = (MPI.Request(),)
"""A phase that is complete at once."""


def choose_algorithm(comm: MPI.Intracomm, rank: int, call: Call, is_ordered: bool) -> Algorithm:
    """Choose by the call alone, so that every rank chooses alike and a repeat need not choose."""
    if call.op is None or call.dtype is None:
        return functools.partial(_move_bytes, comm, rank, call)
    size, nbytes = len(call.world_ranks), math.prod(call.shape) * call.dtype.itemsize
    if not is_ordered and (call.dtype, call.op) in _NATIVE_REDUCTIONS and nbytes <= LONGEST_MESSAGE:
        return functools.partial(_reduce_unordered, comm, call)
    if call.kind == "reduce_scatter":
        return functools.partial(_reduce_scatter, comm, rank, call)
    if call.kind == "reduce" or nbytes * size > _MOST_BYTES_FOLDED_BY_ALL:
        return functools.partial(_reduce_in_rounds, comm, rank, call)
    if size == 2:
        return _swap_and_fold(comm, rank, fold_of_two(call.op, call.dtype))
    return functools.partial(_gather_and_fold, comm, call)


def _move_bytes(comm: MPI.Intracomm, rank: int, call: Call, data: Any, out: Any) -> Phases:
    size, root = len(call.world_ranks), call.root or 0
    match call.kind:
        case "broadcast":
            pieces = _messages(out if data is None else data)
            yield [comm.Ibcast(piece, root) for piece in pieces] or _NOTHING
            if data is not None and out is not data:
                out[...] = data
        case "all_gather" if size > 2 and call.sizes is None and out.nbytes <= LONGEST_MESSAGE:
            yield [comm.Iallgather((data, MPI.BYTE), (out, MPI.BYTE))]
        case "all_gather":
            yield _exchange(comm, rank, [data] * size, cut(out, call.recv_counts))
        case "gather":
            places = None if out is None else cut(out, call.recv_counts)
            yield _exchange(comm, rank, _only(root, data, size), places)
        case "scatter":
            parts = cut(data, call.send_counts) if rank == root else None
            yield _exchange(comm, rank, parts, _only(root, out, size))
        case "all_to_all":
            yield _exchange(comm, rank, cut(data, call.send_counts), cut(out, call.recv_counts))
        case "barrier":
            yield [comm.Ibarrier()]
        case _:
            raise UnsupportedError(f"the MPI backend has no call of kind {call.kind!r}")


def move_message(comm: MPI.Intracomm, call: Call, array: Array) -> Phases:
    """The data of a send or a receive."""
    messages = _messages(array) or [(array, MPI.BYTE)]
    if call.dst is not None:
        yield [comm.Isend(message, call.dst, call.tag) for message in messages]
    else:
        assert call.src is not None
        yield [comm.Irecv(message, call.src, call.tag) for message in messages]


def _swap_and_fold(comm: MPI.Intracomm, rank: int, combine: Combine) -> Algorithm:
    """For two ranks. `out` may be either part of a fold, so the peer's can arrive there."""
    send, receive, peer, byte = comm.Isend, comm.Irecv, 1 - rank, MPI.BYTE

    def phases(data: Array, out: Array) -> Phases:
        other = np.empty_like(data) if out is data else out
        yield send((data, byte), peer, COLLECTIVE_TAG), receive((other, byte), peer, COLLECTIVE_TAG)
        if peer:
            combine(data, other, out)
        else:
            combine(other, data, out)

    return phases


def _gather_and_fold(comm: MPI.Intracomm, call: Call, data: Array, out: Array) -> Phases:
    """Every rank gets all the data, and folds all of it."""
    table = np.empty((len(call.world_ranks), data.size), data.dtype)
    yield [comm.Iallgather((data, MPI.BYTE), (table, MPI.BYTE))]
    fold(list(table), call.op, out)


def _reduce_in_rounds(
    comm: MPI.Intracomm, rank: int, call: Call, data: Array, out: Array | None
) -> Phases:
    """Each rank folds a share of the elements, and sends it to whoever gets the result."""
    size = len(call.world_ranks)
    share = min(_elements_a_round(size, data), -(-data.size // size))
    scratch = np.empty((size, share), data.dtype)
    for start in range(0, data.size, share * size or 1):
        shares = [slice(start + i * share, start + (i + 1) * share) for i in range(size)]
        parts = [data[where] for where in shares]
        places = None if out is None else [out[where] for where in shares]
        total = np.empty_like(parts[rank]) if places is None else places[rank]
        rows = list(scratch[:, : total.size])
        if rank < 2 or out is not data:  # else the fold would overwrite this part before using it
            rows[rank] = parts[rank]
        yield _exchange(comm, rank, parts, rows)
        fold(rows, call.op, total)
        totals = [total] * size if call.root is None else _only(call.root, total, size)
        yield _exchange(comm, rank, totals, places)


def _reduce_scatter(comm: MPI.Intracomm, rank: int, call: Call, data: Array, out: Array) -> Phases:
    """Send part j to rank j, and fold what comes, a limited length in each round."""
    parts = cut(data, call.send_counts)
    step, longest = _elements_a_round(len(parts), out), max(call.send_counts)
    scratch = [np.empty(min(step, out.size), out.dtype) for _ in parts[2:]]
    for start in range(0, longest, step):
        pieces, total, rows = parts, out, scratch.copy()
        if longest > step:
            pieces, total = [part[start : start + step] for part in parts], out[start:][:step]
            rows = [row[: total.size] for row in scratch]
        if len(parts) > 1:
            rows.insert(0, total)  # the first peer's part arrives where the result goes
        rows.insert(rank, pieces[rank])
        yield _exchange(comm, rank, pieces, rows)
        fold(rows, call.op, total)


def _elements_a_round(size: int, like: Array) -> int:
    share = max(_BYTES_A_ROUND // size, _FEWEST_BYTES_A_MESSAGE)
    return min(share, _MOST_BYTES_A_MESSAGE) // like.itemsize


def _exchange(
    comm: MPI.Intracomm, rank: int, sends: _ByRank | None, recvs: _ByRank | None
) -> Sequence[MPI.Request]:
    """Start sending `sends[j]` to each rank j, and receiving `recvs[j]` from it."""
    requests = []
    # Sends first: in shared memory a receive may copy its data at once, while the peer waits.
    for post, arrays in ((comm.Isend, sends), (comm.Irecv, recvs)):
        if arrays is not None:
            for peer in peers_of(rank, len(arrays)):
                for message in _messages(arrays[peer]):
                    requests.append(post(message, peer, COLLECTIVE_TAG))
    if sends and recvs and (own := recvs[rank]) is not None and own is not sends[rank]:
        own[...] = sends[rank]
    return requests or _NOTHING


@functools.cache
def peers_of(rank: int, size: int) -> tuple[int, ...]:
    """The other ranks, in an order that does not have everybody send to rank 0 first."""
    return *range(rank + 1, size), *range(rank)


def _only(rank: int, array: Array, size: int) -> _ByRank:
    return [array if peer == rank else None for peer in range(size)]


def _messages(array: Array | None) -> list[tuple[Array, MPI.Datatype]]:
    """An array as buffers of bytes that are short enough for MPI. An empty one gives none."""
    if array is None or not array.size:
        return []
    if array.nbytes <= LONGEST_MESSAGE:
        return [(array, MPI.BYTE)]
    raw = array.view(np.uint8)
    starts = range(0, raw.size, LONGEST_MESSAGE)
    return [(raw[start : start + LONGEST_MESSAGE], MPI.BYTE) for start in starts]


_OPS = {"sum": MPI.SUM, "avg": MPI.SUM, "prod": MPI.PROD, "max": MPI.MAX, "min": MPI.MIN}

# Only the order may differ from the fold. That leaves out narrow integers, whose sums Open MPI
# saturates; 16-bit floats, which MPI lacks; and the max and min of floats, where MPICH drops NaN.
_NATIVE_REDUCTIONS: dict[tuple[object, str | None], tuple[MPI.Datatype, MPI.Op]] = {
    (np.dtype(code), op): (MPI.Datatype.fromcode(np.dtype(code).char), _OPS[op])
    for codes, ops in (
        (("i4", "i8"), ("sum", "prod", "max", "min")),
        (("f4", "f8", "c8", "c16"), ("sum", "avg", "prod")),
    )
    for code in codes
    for op in ops
}


def _reduce_unordered(comm: MPI.Intracomm, call: Call, data: Any, out: Any) -> Phases:
    # mpi4py would take longer to find the type from the buffers.
    datatype, op = _NATIVE_REDUCTIONS[call.dtype, call.op]
    # MPI does arithmetic only on aligned memory, which an array in a packed file may not be.
    # And MPICH takes an empty `out` at the address of `data` for an overlap.
    sent = data if data.flags.aligned else data.copy()
    total = out if out is None or (out.flags.aligned and out.size) else np.empty_like(out)
    if call.kind == "all_reduce":
        source = MPI.IN_PLACE if total is sent else (sent, datatype)
        yield [comm.Iallreduce(source, (total, datatype), op)]
    elif call.root is not None:
        yield [comm.Ireduce((sent, datatype), (total, datatype), op, call.root)]
    else:
        yield [comm.Ireduce_scatter((sent, datatype), (total, datatype), call.send_counts, op)]
    if total is not out:
        out[...] = total
    if call.op == "avg" and out is not None and len(call.world_ranks) > 1:
        divide(out, len(call.world_ranks))
