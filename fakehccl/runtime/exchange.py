"""Moves the data of a collective, once every member has arrived.

All the ranks' arrays are within reach, so no ring or tree is imitated. The result is computed once
and copied to each rank. Reductions use the MPI backend's left fold, so the bits are equal.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from collectives._calls.arrays import Array
from collectives._calls.buffers import cut
from collectives._calls.reduction import fold, fold_flat
from collectives.call import Call

# A large reduction goes through its arrays in pieces that stay in the processor's cache.
_PIECE_BYTES = 1 << 18


def exchange(calls: Sequence[Call], data: Sequence[Any], outs: Sequence[Any]) -> None:
    """Fill each member's `out` from all members' `data`. Their calls are known to fit."""
    call = calls[0]
    root = call.root or 0
    match call.kind:
        case "all_reduce":
            _reduce(call, data, outs)
        case "reduce":
            _reduce(call, data, [outs[root]])
        case "reduce_scatter":
            total = np.empty_like(data[0])
            _reduce(call, data, [total])
            _deal(total, call, outs)
        case "broadcast":
            _copy(data[root], outs)
        case "scatter":
            _deal(data[root], call, outs)
        case "all_gather":
            _copy(np.concatenate(data, out=outs[0]), outs)
        case "gather":
            np.concatenate(data, out=outs[root])
        case "all_to_all":
            _all_to_all(calls, data, outs)


def _reduce(call: Call, data: Sequence[Array], outs: Sequence[Array]) -> None:
    count, step = data[0].size, _PIECE_BYTES // data[0].itemsize
    total = np.empty(min(count, step), call.dtype)
    if count <= step:
        fold_flat(data, call.op, total)
        _copy(total, outs)
        return
    for start in range(0, count, step):
        piece, part = slice(start, start + step), total[: count - start]
        fold([array[piece] for array in data], call.op, part)
        for out in outs:
            out[piece] = part


def _copy(source: Array, outs: Sequence[Array]) -> None:
    for out in outs:
        if out is not source:
            out[...] = source


def _deal(whole: Array, call: Call, outs: Sequence[Array]) -> None:
    for out, part in zip(outs, cut(whole, call.send_counts), strict=True):
        out[...] = part


def _all_to_all(calls: Sequence[Call], data: Sequence[Array], outs: Sequence[Array]) -> None:
    size = len(calls)
    is_even = all(call.send_sizes is None and call.recv_sizes is None for call in calls)
    if is_even and data[0].nbytes < size * 1024:  # one copy more, but no Python for each pair
        blocks = np.stack(data).reshape(size, size, data[0].size // size)
        for rank, out in enumerate(outs):
            out.reshape(blocks.shape[1:])[...] = blocks[:, rank]
        return
    sent = [cut(array, call.send_counts) for array, call in zip(data, calls, strict=True)]
    for out, parts in zip(outs, zip(*sent, strict=True), strict=True):
        np.concatenate(parts, out=out)
