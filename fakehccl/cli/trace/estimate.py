"""Puts each call of a trace through the cost model."""

import functools
import itertools
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from collectives._trace.members import parse_members
from collectives._trace.records import DONE, Record
from collectives.call import POINT_TO_POINT
from fakehccl.hccl.cost import CostModel

_MOST_REMEMBERED = 4096


def estimate(records: Sequence[Record], model: CostModel) -> list[float | None]:
    """Seconds for each record. None where the call did not complete, or has no formula."""

    @functools.lru_cache(maxsize=_MOST_REMEMBERED)
    def collective(kind: str, members: str, nbytes: int) -> float | None:
        return model.collective(kind, parse_members(members), nbytes)

    exchanges = array("d", bytes(8 * len(records)))
    for position, time in _all_to_alls(records, model):
        exchanges[position] = time

    def seconds(position: int, record: Record) -> float | None:
        if record.status != DONE:
            return None
        if record.kind in POINT_TO_POINT:
            return _messages(record, model)
        if record.kind == "all_to_all":
            return exchanges[position]
        return collective(record.kind, record.members, record.buffer_bytes)

    return [seconds(position, record) for position, record in enumerate(records)]


def _messages(record: Record, model: CostModel) -> float:
    """The halves of a `sendrecv` run at once."""
    rank, dst, src = record.rank, record.dst, record.src
    return max(
        0.0 if dst is None else model.message(rank, dst, record.buffer_bytes),
        0.0 if src is None else model.message(src, rank, record.received_bytes),
    )


def _all_to_alls(records: Sequence[Record], model: CostModel) -> Iterator[tuple[int, float]]:
    """The position and time of each. A step lasts as long as its slowest member's message."""
    groups: defaultdict[tuple[str, int], dict[int, array[int]]] = defaultdict(dict)
    for position, record in enumerate(records):
        if record.kind == "all_to_all":
            by_rank = groups[record.members, record.group]
            by_rank.setdefault(record.rank, array("q")).append(position)

    @functools.lru_cache(maxsize=_MOST_REMEMBERED)
    def if_even(members: str, received: int) -> float:
        ranks = parse_members(members)
        share = received // max(len(ranks) - 1, 1)
        return model.all_to_all(ranks, np.broadcast_to(share, (len(ranks), len(ranks))))

    for (members, _), by_rank in groups.items():
        for row in itertools.zip_longest(*by_rank.values()):
            positions = [position for position in row if position is not None]
            meeting = [records[position] for position in positions]
            received = meeting[0].received_bytes
            if all(r.senders is None and r.received_bytes == received for r in meeting):
                seconds = if_even(members, received)
            else:
                seconds = _if_uneven(parse_members(members), meeting, model)
            yield from ((position, seconds) for position in positions)


def _if_uneven(members: tuple[int, ...], meeting: list[Record], model: CostModel) -> float:
    places = {rank: place for place, rank in enumerate(members)}
    sent = np.zeros((len(members), len(members)))
    for record in meeting:
        column = sent[:, places[record.rank]]
        if record.senders is None:
            column[:] = record.received_bytes // max(len(members) - 1, 1)
        else:
            column[[places[rank] for rank in record.senders]] = list(record.senders.values())
    return model.all_to_all(members, sent)
