"""Compares the ranks' calls before any data reaches the user's arrays.

Sending a whole description of each call would cost more than a small call does. So each rank sends
a header of fixed size with a 64-bit digest of what all must pass alike. The size is fixed because
ranks that disagree about the call must still agree about this exchange. Whole calls travel only
when the digests differ, to word the error.

The exchange costs a round trip. To win that back, data that fits is sent inside the header, and a
small call then takes no second round.

In an `all_to_all` the lengths may differ between ranks, so long as each pair agrees. One digest
cannot express that, so each header also has a weighted sum of lengths: see `_balance`.
"""

from __future__ import annotations

import functools
import hashlib
import math
import struct
from collections.abc import Callable, Generator, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from collectives._calls.arrays import Array
from collectives._calls.reduction import fold, fold_of_two
from collectives._diagnostics.format import format_table, group_rows
from collectives._diagnostics.mismatch import (
    compare_collectives,
    compare_messages,
    is_pairwise,
    name_group,
    pairwise_lengths,
    signature,
)
from collectives.call import GATHERS, Call
from collectives.errors import MismatchError
from collectives.mpi import codec
from collectives.mpi.algorithms import (
    HEADER_TAG,
    REPLY_TAGS,
    choose_algorithm,
    move_message,
    peers_of,
)
from collectives.mpi.lanes import HandleOptions, Lane, MakePhases, Phases

# A header is three words (the digest, `_balance`, and whether the data is included), a word of
# padding, and room for the data.
_WORDS = 20
_HEADER_BYTES = 8 * _WORDS
_LEADING_WORDS = struct.Struct("=3Q8x")
_PAYLOAD_AT = _LEADING_WORDS.size
_PAYLOAD_BYTES = _HEADER_BYTES - _PAYLOAD_AT
# Up to this size each rank sends to every other, by persistent requests. On two ranks that takes
# half to three quarters of the time of MPI's all-gather, but it grows in proportion to the size.
_MOST_RANKS_SENT_TO_DIRECTLY = 8
_SCATTERS = frozenset({"reduce_scatter", "scatter", "all_to_all"})
_MAY_FIT = _SCATTERS | GATHERS | {"all_reduce", "reduce", "broadcast"}


class Headers:
    """The headers of one communicator's collectives, of which one is under way at a time."""

    def __init__(self, lane: Lane, rank: int, size: int, is_world: bool) -> None:
        self._lane, self._rank, self._size, self._is_world = lane, rank, size, is_world
        self._is_direct = 1 < size <= _MOST_RANKS_SENT_TO_DIRECTLY
        self._table = memoryview(bytearray(_HEADER_BYTES * size))
        words = self._table.cast("Q")
        self._digests, self._balances, self._have_data = (words[i::_WORDS] for i in range(3))
        self._requests: list[MPI.Prequest] = []

    def can_carry(self, data: Array | None) -> bool:
        """Whether `data` travels sooner in the headers than in a collective of MPI's own."""
        return self._is_direct and data is not None and data.nbytes <= _PAYLOAD_BYTES

    def prepare(
        self, comm: MPI.Intracomm, call: Call, options: HandleOptions, gives_data: bool
    ) -> MakePhases:
        """Work out this rank's header for a call, and all else that its repeats have in common."""
        is_refused = call._refusal is not None
        digest = 0 if is_refused else _digest(signature(call), options.ordered or call.op is None)
        pairwise = not is_refused and is_pairwise(call)
        rows = self._data_rows(call)
        balance = _balance(call, self._rank) if pairwise else 0
        words = _LEADING_WORDS.pack(digest, balance, rows is not None)
        length = rows[0].nbytes if rows is not None and gives_data else 0
        place = self._row(self._rank)[: _PAYLOAD_AT + length]
        expected = memoryview(struct.pack("Q", digest) * self._size).cast("Q")
        deliver = None if rows is None else _delivery(call, self._rank, rows)
        move = choose_algorithm(comm, self._rank, call, options.ordered)
        lane, requests = self._lane, self._persistent_requests(comm)

        def phases(number: int, data: Any, out: Any) -> Phases:
            """Swap and compare headers, and then move the data unless they have carried it."""
            place[:] = words + data.tobytes() if length else words
            for request in requests:
                request.Start()
            yield requests or [comm.Iallgather(MPI.IN_PLACE, self._table)]
            lane.matched = lane.settled + 1
            differ = self._digests != expected or (pairwise and sum(self._balances) % 2**64)
            if differ and options.check:
                yield from explain_collective(comm, call, options.ordered, number, self._is_world)
            # In an all_to_all some ranks' data may fit, and others' not.
            if deliver is None or (pairwise and 0 in self._have_data):
                if call.dtype is not None:
                    yield from move(data, out)
            elif out is not None:
                deliver(out)

        return phases

    def free(self) -> None:
        while self._requests:
            self._requests.pop().Free()

    def _persistent_requests(self, comm: MPI.Intracomm) -> list[MPI.Prequest]:
        """The requests that swap the headers. None are needed if MPI's all-gather does that."""
        if self._is_direct and not self._requests:
            peers, own = peers_of(self._rank, self._size), self._row(self._rank)
            sends = [comm.Send_init(own, peer, HEADER_TAG) for peer in peers]
            receives = [comm.Recv_init(self._row(peer), peer, HEADER_TAG) for peer in peers]
            self._requests += sends + receives  # at once, so that a signal cannot leave only half
        return self._requests

    def _row(self, rank: int) -> memoryview:
        return self._table[rank * _HEADER_BYTES : (rank + 1) * _HEADER_BYTES]

    def _data_rows(self, call: Call) -> Array | None:
        """A view of the data in the headers, with a row for each rank. None if it does not fit."""
        count, dtype = math.prod(call.shape), call.dtype
        may_fit = call.kind in _MAY_FIT and not (call.sizes or call.send_sizes or call.recv_sizes)
        if dtype is None or not may_fit or count * dtype.itemsize > _PAYLOAD_BYTES:
            return None
        strides = _HEADER_BYTES, dtype.itemsize
        return np.ndarray((self._size, count), dtype, self._table, _PAYLOAD_AT, strides)


def _delivery(call: Call, rank: int, rows: Array) -> Callable[[Array], object]:
    """The function that fills `out` from the data that has arrived in the headers."""
    if call.kind in _SCATTERS:
        share = rows.shape[1] // len(rows)
        rows = rows[:, rank * share : (rank + 1) * share]
    if call.op is not None and len(rows) == 2:
        return functools.partial(fold_of_two(call.op, rows.dtype), *rows)
    if call.op is not None:
        return functools.partial(fold, list(rows), call.op)
    source = rows[call.root or 0] if call.kind in ("broadcast", "scatter") else rows

    def copy(out: Array) -> None:
        out.reshape(source.shape)[...] = source

    return copy


def explain_collective(
    comm: MPI.Intracomm, call: Call, is_ordered: bool, number: int, is_world: bool
) -> Phases:
    """The digests differ: gather the calls themselves, and raise the error."""
    own = codec.encode((call, is_ordered))
    lengths = np.empty(len(call.world_ranks), np.int64)
    yield [comm.Iallgather(np.array([len(own)], np.int64), lengths)]
    table = np.empty((len(lengths), lengths.max()), np.uint8)
    yield [comm.Iallgather(own.ljust(table.shape[1]), table)]
    calls, orders = zip(*(codec.decode(row.tobytes()) for row in table), strict=True)
    if error := compare_collectives(calls, number, is_world):
        raise error
    rows = [(f"{c} with ordered={order}", c.site) for c, order in zip(calls, orders, strict=True)]
    raise MismatchError(
        f"call {number} on {name_group(call.world_ranks, is_world)} differs in ordered=\n"
        f"{format_table(group_rows(zip(call.world_ranks, rows, strict=True)))}\n"
        "Pass the same options to init() on every rank."
    )


def checked_message(comm: MPI.Intracomm, lane: Lane, call: Call, array: Array) -> Phases:
    """Both ends swap headers, so a send waits for its receive and both see a mismatch."""
    is_sender, is_small = call.dst is not None, array.nbytes <= _PAYLOAD_BYTES
    launch = call._launch.tag or 0, call._launch.layout
    digest = _message_digest(call.shape, array.dtype, call._purpose, *launch)
    # The byte after the digest carries `Launch.received`, plus one.
    own = digest + bytes([0 if call._launch.received is None else call._launch.received + 1])
    if is_sender and is_small:
        own += array.tobytes()
    theirs = bytearray(_HEADER_BYTES)
    yield _swap(comm, call, own, theirs)
    lane.matched = lane.settled + 1
    if not theirs.startswith(digest):
        other = yield from _swap_calls(comm, call)
        error = compare_messages(call, other) if is_sender else compare_messages(other, call)
        assert error is not None
        raise error
    if received := theirs[len(digest)]:
        lane.queue[0].peer_received = received - 1
    if not is_small:
        yield from move_message(comm, call, array)
    elif not is_sender:
        array[...] = np.frombuffer(theirs, array.dtype, array.size, _PAYLOAD_AT)


def _swap(comm: MPI.Intracomm, call: Call, own: bytes, theirs: bytearray) -> list[MPI.Request]:
    if call.dst is not None:
        peer, outward, inward = call.dst, call.tag, call.tag + REPLY_TAGS
    else:
        assert call.src is not None
        peer, outward, inward = call.src, call.tag + REPLY_TAGS, call.tag
    return [comm.Irecv(theirs, peer, inward), comm.Isend(own, peer, outward)]


def _swap_calls(comm: MPI.Intracomm, call: Call) -> Generator[Sequence[MPI.Request], None, Call]:
    own, length = codec.encode(call), bytearray(8)
    yield _swap(comm, call, len(own).to_bytes(8), length)
    theirs = bytearray(int.from_bytes(length))
    yield _swap(comm, call, own, theirs)
    other: Call = codec.decode(theirs)
    return other


def _digest(*values: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(values).encode(), digest_size=8).digest())


@functools.lru_cache(maxsize=256)
def _message_digest(shape: tuple[int, ...], dtype: np.dtype[Any], *more: object) -> bytes:
    return _digest(shape, dtype.name, *more).to_bytes(_PAYLOAD_AT - 1)


def _balance(call: Call, rank: int) -> int:
    """A weighted sum of the lengths sent, less those expected.

    Each pair of ranks has its own weight, so all ranks' balances cancel only if each pair agrees.
    """
    sent, expected = pairwise_lengths(call)
    return (
        sum(length * _weight(rank, peer) for peer, length in enumerate(sent))
        - sum(length * _weight(peer, rank) for peer, length in enumerate(expected))
    ) % 2**64


@functools.cache
def _weight(sender: int, receiver: int) -> int:
    return _digest(sender, receiver) | 1
