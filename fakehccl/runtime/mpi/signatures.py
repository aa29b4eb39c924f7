"""Compares type signatures: the basic types that are sent, whatever their places in memory.

Types that hold the same values are one type here, as MPI_LONG and MPI_INT64_T are. MPI_BYTE and
MPI_PACKED fit anything, since real programs rely on that and all ranks have one byte order.
"""

from collections.abc import Iterator
from itertools import chain, repeat

from fakehccl.runtime.mpi.protocol import Signature

RAW, PICKLE = "r1", "p1"
PICKLED: Signature = (((PICKLE, 1),), 0)
"""An object, whose length the receiver does not know."""

_HOLD_PICKLES = (PICKLE, "u1", "i1", "S1")


def width(code: str) -> int:
    return int(code[1:])


def size_of(signature: Signature) -> int:
    runs, count = signature
    return count * sum(width(code) * length for code, length in runs)


def types_fit(sent: Signature, expected: Signature) -> bool:
    """Whether they agree as far as the shorter one goes."""
    if sent[0] == expected[0]:
        return True
    ours, theirs = {code for code, _ in sent[0]}, {code for code, _ in expected[0]}
    if {RAW} in (ours, theirs):
        return True
    if PICKLE in ours | theirs:
        return (ours | theirs).issubset(_HOLD_PICKLES)
    left, right = _runs(sent), _runs(expected)
    (a, m), (b, n) = ("", 0), ("", 0)
    try:
        while True:
            a, m = (a, m) if m else next(left)
            b, n = (b, n) if n else next(right)
            if a != b and RAW not in (a, b):
                return False
            m, n = m - min(m, n), n - min(m, n)
    except StopIteration:
        return True


def _runs(signature: Signature) -> Iterator[tuple[str, int]]:
    """With lengths in bytes."""
    runs = [(code, length * width(code)) for code, length in signature[0]]
    if len(runs) == 1:
        return iter([(runs[0][0], runs[0][1] * signature[1])] if signature[1] else [])
    return chain.from_iterable(repeat(runs, signature[1]))
