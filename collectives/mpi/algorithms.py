"""Moves the data of calls that are known to fit. MPI carries bytes; the arithmetic is ours."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from collectives._calls.arguments import LARGEST_TAG
from collectives._calls.arrays import Array
from collectives._calls.buffers import cut
from collectives._calls.reduction import divide, fold
from collectives.call import Call
from collectives.errors import UnsupportedError
from collectives.mpi.lanes import Phases

# Users' messages keep their tags. Receivers' replies come next, and then all collectives share one.
REPLY_TAGS = LARGEST_TAG + 1
COLLECTIVE_TAG = 2 * REPLY_TAGS

LONGEST_MESSAGE = 1 << 30  # Open MPI refuses counts of 2**31 and more

# Up to this many bytes from all ranks together, each rank folds everything, to save a phase.
_MOST_BYTES_FOLDED_BY_ALL = 1 << 18
# A large reduction takes this much at a time, which bounds its scratch space and stays in cache.
_BYTES_A_ROUND = 1 << 20
_FEWEST_BYTES_A_MESSAGE = 1 << 15


def move(comm: MPI.Intracomm, call: Call, data: Any, out: Any) -> Phases:
    """The phases of a collective. `data` and `out` are as `Backend.start` gets them."""
    rank, size, root = comm.Get_rank(), len(call.world_ranks), call.root or 0
    match call.kind:
        case "all_reduce" if data.nbytes * size <= _MOST_BYTES_FOLDED_BY_ALL:
            yield from _gather_and_fold(comm, call, data, out)
        case "all_reduce" | "reduce":
            yield from _reduce_in_rounds(comm, call, data, out)
        case "reduce_scatter":
            yield from _reduce_scatter(comm, call, cut(data, call.send_counts), out)
        case "broadcast":
            yield from _some(
                [comm.Ibcast(m, root) for m in _messages(out if data is None else data)]
            )
            if data is not None and out is not data:
                out[...] = data
        case "all_gather" if call.sizes is None and out.nbytes <= LONGEST_MESSAGE:
            yield [comm.Iallgather(data.view(np.uint8), out.view(np.uint8))]
        case "all_gather" | "gather":
            receivers = range(size) if call.root is None else [root]
            places = [] if out is None else cut(out, call.recv_counts)
            yield from _exchange(comm, dict.fromkeys(receivers, data), dict(enumerate(places)))
        case "scatter":
            parts = cut(data, call.send_counts) if rank == root else []
            yield from _exchange(comm, dict(enumerate(parts)), {root: out})
        case "all_to_all":
            parts, places = cut(data, call.send_counts), cut(out, call.recv_counts)
            yield from _exchange(comm, dict(enumerate(parts)), dict(enumerate(places)))
        case "barrier":
            yield [comm.Ibarrier()]
        case _:
            raise UnsupportedError(f"the MPI backend has no call of kind {call.kind!r}")


def move_message(comm: MPI.Intracomm, call: Call, array: Array) -> Phases:
    """The data of a send or a receive."""
    messages = _messages(array) or [array.view(np.uint8)]
    if call.dst is not None:
        yield [comm.Isend(message, call.dst, call.tag) for message in messages]
    else:
        assert call.src is not None
        yield [comm.Irecv(message, call.src, call.tag) for message in messages]


def _gather_and_fold(comm: MPI.Intracomm, call: Call, data: Array, out: Array) -> Phases:
    rank, size = comm.Get_rank(), len(call.world_ranks)
    if size == 2:  # the other's data is all that is needed, and `out` may be either part
        other, peer = np.empty_like(data), 1 - rank
        yield [
            comm.Irecv(other.view(np.uint8), peer, COLLECTIVE_TAG),
            comm.Isend(data.view(np.uint8), peer, COLLECTIVE_TAG),
        ]
        fold((other, data) if rank else (data, other), call.op, out)
        return
    table = np.empty((size, data.size), data.dtype)
    yield [comm.Iallgather(data.view(np.uint8), table.view(np.uint8))]
    fold(list(table), call.op, out)


def _reduce_in_rounds(comm: MPI.Intracomm, call: Call, data: Array, out: Array | None) -> Phases:
    """Each rank folds a share of the elements, and sends it to whoever gets the result."""
    rank, size = comm.Get_rank(), len(call.world_ranks)
    receivers = range(size) if call.root is None else [call.root]
    share = min(_elements_a_round(size, data), -(-data.size // size))
    table = np.empty((size, share), data.dtype)
    for start in range(0, data.size, share * size or 1):
        shares = [slice(start + i * share, start + (i + 1) * share) for i in range(size)]
        parts = [data[where] for where in shares]
        places = {} if out is None else {i: out[where] for i, where in enumerate(shares)}
        total = places.pop(rank) if places else np.empty_like(parts[rank])
        yield from _fold_own_part(comm, call, parts, table, total, is_in_place=out is data)
        others = (peer for peer in receivers if peer != rank)
        yield from _exchange(comm, dict.fromkeys(others, total), places)


def _reduce_scatter(comm: MPI.Intracomm, call: Call, parts: Sequence[Array], out: Array) -> Phases:
    step = _elements_a_round(len(parts), out)
    table = np.empty((len(parts), min(step, out.size)), out.dtype)
    for start in range(0, max(call.send_counts), step):
        where = slice(start, start + step)
        pieces = [part[where] for part in parts]
        yield from _fold_own_part(comm, call, pieces, table, out[where], is_in_place=False)


def _fold_own_part(
    comm: MPI.Intracomm,
    call: Call,
    parts: Sequence[Array],
    table: Array,
    total: Array,
    *,
    is_in_place: bool,
) -> Phases:
    """Send part j to rank j, and fold what comes into `total`. `table` is scratch space."""
    rank = comm.Get_rank()
    rows = list(table[:, : total.size])
    sends, recvs = dict(enumerate(parts)), dict(enumerate(rows))
    if rank < 2 or not is_in_place:  # else the fold would overwrite its own part before using it
        rows[rank] = sends.pop(rank)
        del recvs[rank]
    yield from _exchange(comm, sends, recvs)
    fold(rows, call.op, total)


def _elements_a_round(size: int, like: Array) -> int:
    return max(_BYTES_A_ROUND // size, _FEWEST_BYTES_A_MESSAGE) // like.itemsize


def _exchange(comm: MPI.Intracomm, sends: dict[int, Array], recvs: dict[int, Array]) -> Phases:
    """Send to and receive from the given ranks. Empty arrays do not travel."""
    rank = comm.Get_rank()
    requests = [
        post(message, peer, COLLECTIVE_TAG)
        for post, arrays in ((comm.Irecv, recvs), (comm.Isend, sends))
        for peer in _starting_after(rank, arrays)
        for message in _messages(arrays[peer])
    ]
    if rank in recvs:
        recvs[rank][...] = sends[rank]
    return _some(requests)


def _starting_after(rank: int, peers: Iterable[int]) -> list[int]:
    """The other ranks, in an order that does not have everybody send to rank 0 first."""
    return [peer for peer in peers if peer > rank] + [peer for peer in peers if peer < rank]


def _messages(array: Array) -> list[Array]:
    raw = array.view(np.uint8)
    return [raw[start : start + LONGEST_MESSAGE] for start in range(0, raw.size, LONGEST_MESSAGE)]


def _some(requests: list[MPI.Request]) -> Phases:
    if requests:
        yield requests


_OPS = {"sum": MPI.SUM, "avg": MPI.SUM, "prod": MPI.PROD, "max": MPI.MAX, "min": MPI.MIN}

# Only the order may differ from the fold. That leaves out narrow integers, whose sums Open MPI
# saturates; 16-bit floats, which MPI lacks; and the max and min of floats, where MPICH drops NaN.
_TRUSTED = frozenset(
    {(np.dtype(code), op) for code in ("i4", "i8") for op in ("sum", "prod", "max", "min")}
    | {(np.dtype(code), op) for code in ("f4", "f8", "c8", "c16") for op in ("sum", "avg", "prod")}
)


def mpi_can_reduce(call: Call, data: Any) -> bool:
    return (call.dtype, call.op) in _TRUSTED and data.nbytes <= LONGEST_MESSAGE


def reduce_unordered(comm: MPI.Intracomm, call: Call, data: Any, out: Any) -> Phases:
    assert call.op is not None
    op = _OPS[call.op]
    # MPI does arithmetic only on aligned memory, which an array in a packed file may not be.
    # And MPICH takes an empty `out` at the address of `data` for an overlap.
    sent = data if data.flags.aligned else data.copy()
    total = out if out is None or (out.flags.aligned and out.size) else np.empty_like(out)
    if call.kind == "all_reduce":
        yield [comm.Iallreduce(MPI.IN_PLACE if total is sent else sent, total, op)]
    elif call.root is not None:
        yield [comm.Ireduce(sent, total, op, call.root)]
    else:
        yield [comm.Ireduce_scatter(sent, total, call.send_counts, op)]
    if total is not out:
        out[...] = total
    if call.op == "avg" and out is not None and len(call.world_ranks) > 1:
        with np.errstate(all="ignore"):
            divide(out, len(call.world_ranks))
