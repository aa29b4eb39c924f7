"""Estimates the time of calls from HCCL's planning formulas. Nothing here was measured.

As in those formulas, `p` counts ranks and `n` the bytes of the whole buffer. Times are seconds.
"""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from collectives._diagnostics.format import join_words
from collectives.errors import UnsupportedError
from fakehccl.hccl.chips import Chip
from fakehccl.hccl.rank_table import RankTable


class Link(NamedTuple):
    latency: float
    bandwidth: float
    """Bytes a second."""

    def seconds(self, steps: int, nbytes: Any) -> Any:
        return steps * self.latency + nbytes / self.bandwidth


class Links(NamedTuple):
    within: Link
    """A server."""
    between: Link


_910B_LINKS = Links(Link(13e-6, 18.3e9), Link(60e-6, 20e9))
LINKS = {
    "910": Links(Link(13e-6, 10e9), Link(60e-6, 10e9)),
    "910B": _910B_LINKS,
    "910C": _910B_LINKS,
}


class Algorithm(NamedTuple):
    """For p ranks and n bytes: the steps, and the bytes that cross one link."""

    one_pass: Callable[[int, float], tuple[int, float]]
    """An all-gather, a reduce-scatter or a scatter. An all-reduce is two."""
    broadcast: Callable[[int, float], tuple[int, float]]


def _doublings(p: int) -> int:
    return (p - 1).bit_length()


_MESH = Algorithm(lambda p, n: (1, n / p), lambda p, n: (2, 2 * n / p))
BETWEEN_SERVERS = {
    "ring": Algorithm(lambda p, n: (p - 1, (p - 1) / p * n), lambda p, n: (p - 1, (p - 1) * n)),
    "halving-doubling": Algorithm(
        lambda p, n: (_doublings(p), (p - 1) / p * n),
        lambda p, n: (_doublings(p), _doublings(p) * n),
    ),
}

# HCCL gives no formula for gather, reduce or barrier. They cost as a scatter and a broadcast
# would in reverse, and as an all-reduce of nothing.
_PASSES = {
    **dict.fromkeys(["all_gather", "all_gather_object", "reduce_scatter", "scatter", "gather"], 1),
    **dict.fromkeys(["all_reduce", "barrier"], 2),
}
_BROADCASTS = frozenset({"broadcast", "broadcast_object", "reduce"})


def links_of(chip: Chip) -> Links:
    if chip.name not in LINKS:
        raise UnsupportedError(
            f"the cost model has no constants for Ascend {chip.name}, so it cannot estimate time; "
            f"it has them for {join_words(list(LINKS))}"
        )
    return LINKS[chip.name]


class CostModel:
    """Mesh within a server, and one of `BETWEEN_SERVERS` between them. Ranks are world ranks."""

    def __init__(self, links: Links, table: RankTable, between: str = "ring") -> None:
        self._links, self._between = links, BETWEEN_SERVERS[between]
        numbers = {server: number for number, server in enumerate(table.servers)}
        self._servers = [numbers[device.server_id] for device in table.devices]

    def message(self, src: int, dst: int, n: int) -> float:
        if src == dst:
            return 0.0
        is_local = self._servers[src] == self._servers[dst]
        return float((self._links.within if is_local else self._links.between).seconds(1, n))

    def collective(self, kind: str, members: Sequence[int], n: int) -> float | None:
        """None for a kind that has no formula.

        Across servers, the ranks of each share the buffer out, and each takes its share across.
        The fullest server sets the time within, and the emptiest the size of a share.
        """
        if kind not in _PASSES and kind not in _BROADCASTS:
            return None
        counts = Counter(self._servers[rank] for rank in members).values()
        cost = functools.partial(_phase, kind)
        within = cost(_MESH, self._links.within, max(counts), n)
        return within + cost(self._between, self._links.between, len(counts), n / min(counts))

    def all_to_all(self, members: Sequence[int], sent: NDArray[Any]) -> float:
        """Pairwise: in step s each member sends to the one s places on, and the slowest counts.

        `sent[i, j]` is the bytes from the i-th member to the j-th.
        """
        within, between = self._links
        servers = np.array([self._servers[rank] for rank in members])
        senders = np.arange(len(members))
        total = 0.0
        for step in range(1, len(members)):
            receivers = np.roll(senders, -step)
            sizes, is_local = sent[senders, receivers], servers == servers[receivers]
            total += np.where(is_local, within.seconds(1, sizes), between.seconds(1, sizes)).max()
        return float(total)


def _phase(kind: str, algorithm: Algorithm, link: Link, p: int, n: float) -> float:
    if p == 1:
        return 0.0
    if kind in _BROADCASTS:
        return float(link.seconds(*algorithm.broadcast(p, n)))
    return _PASSES[kind] * float(link.seconds(*algorithm.one_pass(p, n)))
