"""Compares the ranks' calls before any data moves.

Each rank sends a header of fixed size: a digest of its call, and its data if that fits. Whole
calls travel only when the digests differ.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from collectives._calls.arrays import Array
from collectives._calls.reduction import fold
from collectives._diagnostics.format import format_table, group_rows
from collectives._diagnostics.mismatch import (
    compare_collectives,
    compare_messages,
    is_pairwise,
    name_group,
    pairwise_lengths,
    signature,
)
from collectives.call import Call
from collectives.errors import MismatchError
from collectives.mpi import codec
from collectives.mpi.algorithms import REPLY_TAGS, move_message
from collectives.mpi.lanes import Lane, Phases

# A header is a digest, a balance (see `_balance`) and a payload.
_WORDS = 16
_HEADER_BYTES = 8 * _WORDS
_PAYLOAD_AT = 16
_PAYLOAD_BYTES = _HEADER_BYTES - _PAYLOAD_AT
_MOST_RECIPES = 256
_RIDE_ALONG = frozenset({"all_reduce", "reduce", "all_gather", "gather", "broadcast"})


class Recipe(NamedTuple):
    """What can be worked out once for a call that is made again and again."""

    call: Call
    prefix: bytes
    digests: list[int]
    is_pairwise: bool
    own: Array | None
    """Where this rank's data goes in its header, if it fits."""
    parts: list[Array]
    """Where every rank's data then arrives."""


class Headers:
    """The headers of one communicator's collectives, of which one is under way at a time."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank = rank
        self.own = bytearray(_HEADER_BYTES)
        self.table = bytearray(_HEADER_BYTES * size)
        words = memoryview(self.table).cast("Q")
        self._digests, self._balances = words[::_WORDS], words[1::_WORDS]
        self._recipes: dict[tuple[int, bool], Recipe] = {}

    def fill(self, call: Call, is_ordered: bool, data: Array | None) -> Recipe:
        # A recipe keeps its call alive, so that id is not reused.
        recipe = self._recipes.get((id(call), is_ordered))
        if recipe is None:
            if len(self._recipes) >= _MOST_RECIPES:
                self._recipes.clear()
            recipe = self._recipes[id(call), is_ordered] = self._prepare(call, is_ordered)
        self.own[:_PAYLOAD_AT] = recipe.prefix
        if recipe.own is not None and data is not None:
            recipe.own[...] = data
        return recipe

    def agree(self, recipe: Recipe) -> bool:
        if self._digests.tolist() != recipe.digests:
            return False
        return not recipe.is_pairwise or sum(self._balances.tolist()) % 2**64 == 0

    def _prepare(self, call: Call, is_ordered: bool) -> Recipe:
        size, is_refused = len(call.world_ranks), call._refusal is not None
        digest = 0 if is_refused else _digest(signature(call), is_ordered or call.op is None)
        pairwise = not is_refused and is_pairwise(call)
        balance = _balance(call, self._rank) if pairwise else 0
        prefix = np.array([digest, balance], np.uint64).tobytes()
        own, parts = None, []
        if call.kind in _RIDE_ALONG and call.dtype is not None and call.sizes is None:
            count = int(np.prod(call.shape))
            if count * call.dtype.itemsize <= _PAYLOAD_BYTES:
                own = np.frombuffer(self.own, call.dtype, count, _PAYLOAD_AT)
                starts = range(_PAYLOAD_AT, len(self.table), _HEADER_BYTES)
                parts = [np.frombuffer(self.table, call.dtype, count, start) for start in starts]
        return Recipe(call, prefix, [digest] * size, pairwise, own, parts)


def finish_from_headers(recipe: Recipe, out: Array | None) -> None:
    """Complete a call whose data came with the headers."""
    call = recipe.call
    if out is None:
        return
    if call.op is not None:
        fold(recipe.parts, call.op, out)
    elif call.kind == "broadcast":
        out[...] = recipe.parts[call.root or 0]
    else:
        np.concatenate(recipe.parts, out=out)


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
    is_sender, rides_along = call.dst is not None, array.nbytes <= _PAYLOAD_BYTES
    launch = call._launch.tag or 0, call._launch.layout
    digest = _message_digest(call.shape, array.dtype, call._purpose, *launch)
    own = digest + array.tobytes() if is_sender and rides_along else digest
    theirs = bytearray(_HEADER_BYTES)
    yield _swap(comm, call, own, theirs)
    lane.matched = lane.settled + 1
    if not theirs.startswith(digest):
        other = yield from _swap_calls(comm, call)
        error = compare_messages(call, other) if is_sender else compare_messages(other, call)
        assert error is not None
        raise error
    if not rides_along:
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


def _swap_calls(comm: MPI.Intracomm, call: Call) -> Generator[list[MPI.Request], None, Call]:
    own, length = codec.encode(call), bytearray(8)
    yield _swap(comm, call, len(own).to_bytes(8), length)
    theirs = bytearray(int.from_bytes(length))
    yield _swap(comm, call, own, theirs)
    other: Call = codec.decode(theirs)
    return other


def _digest(*values: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(values).encode(), digest_size=8).digest())


@functools.lru_cache(maxsize=_MOST_RECIPES)
def _message_digest(shape: tuple[int, ...], dtype: np.dtype[Any], *more: object) -> bytes:
    return _digest(shape, dtype.name, *more).to_bytes(_PAYLOAD_AT)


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
