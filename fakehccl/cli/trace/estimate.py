"""Puts each call of a trace through the cost model."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from collectives._trace.members import parse_members
from collectives._trace.records import DONE, Record
from collectives.call import POINT_TO_POINT
from fakehccl.hccl.cost import CostModel


def estimate(records: Sequence[Record], model: CostModel) -> list[float | None]:
    """Seconds for each record. None where the call did not complete, or has no formula."""

    @functools.cache
    def collective(kind: str, members: str, nbytes: int) -> float | None:
        return model.collective(kind, parse_members(members), nbytes)

    exchanges = dict(_all_to_alls(records, model))

    def seconds(record: Record) -> float | None:
        if record.status != DONE:
            return None
        if record.kind in POINT_TO_POINT:
            return _messages(record, model)
        if record.kind == "all_to_all":
            return exchanges[record.rank, record.number]
        return collective(record.kind, record.members, record.buffer_bytes)

    return [seconds(record) for record in records]


def _messages(record: Record, model: CostModel) -> float:
    """The halves of a `sendrecv` run at once."""
    rank, dst, src = record.rank, record.dst, record.src
    return max(
        0.0 if dst is None else model.message(rank, dst, record.buffer_bytes),
        0.0 if src is None else model.message(src, rank, record.received_bytes),
    )


def _all_to_alls(
    records: Sequence[Record], model: CostModel
) -> Iterator[tuple[tuple[int, int], float]]:
    """Each step takes as long as its slowest message, so this needs all members' records."""
    turns: Counter[tuple[int, str, int]] = Counter()
    meetings: defaultdict[tuple[str, int, int], list[Record]] = defaultdict(list)
    for record in records:
        if record.kind == "all_to_all":
            seat = record.rank, record.members, record.group
            meetings[record.members, record.group, turns[seat]].append(record)
            turns[seat] += 1

    @functools.cache
    def if_even(members: str, received: int) -> float:
        ranks = parse_members(members)
        share = received // max(len(ranks) - 1, 1)
        return model.all_to_all(ranks, np.broadcast_to(share, (len(ranks), len(ranks))))

    for (members, _, _), meeting in meetings.items():
        received = meeting[0].received_bytes
        if all(r.senders is None and r.received_bytes == received for r in meeting):
            seconds = if_even(members, received)
        else:
            seconds = _if_uneven(parse_members(members), meeting, model)
        yield from (((record.rank, record.number), seconds) for record in meeting)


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
