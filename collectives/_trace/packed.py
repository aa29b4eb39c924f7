"""Holds millions of records in less memory than their text in a trace file takes."""

import pickle
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from collectives._trace.records import Record


class PackedRecords(Sequence[Record]):
    """Records as bytes in one buffer, which only this class ever writes."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._edges = array("q", [0])
        self._ranks, self._numbers, self._order = array("q"), array("q"), array("q")

    def append(self, record: Record) -> None:
        self._order.append(len(self._order))
        self._ranks.append(record.rank)
        self._numbers.append(record.number)
        self._data += pickle.dumps(tuple(record))
        self._edges.append(len(self._data))

    def sort(self) -> int | None:
        """Order them by rank and number. If one repeats another, give its place as appended."""
        ranks, numbers = np.asarray(self._ranks), np.asarray(self._numbers)
        order = np.lexsort((numbers, ranks))
        repeats = order[1:][(np.diff(ranks[order]) == 0) & (np.diff(numbers[order]) == 0)]
        if repeats.size:
            return int(repeats.min())
        self._order = array("q", order.astype(np.int64).tobytes())
        return None

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(map(self._unpack, self._order[index]))
        return self._unpack(self._order[index])

    def __iter__(self) -> Iterator[Record]:
        return map(self._unpack, self._order)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def _unpack(self, place: int) -> Record:
        return Record._make(pickle.loads(self._data[self._edges[place] : self._edges[place + 1]]))
