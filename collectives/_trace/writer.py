"""Writes a trace file, to which the other ranks of a job can add their own calls."""

import json
import os
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import BinaryIO

from collectives._files import is_stream, write_file
from collectives._trace.records import FORMAT, VERSION, Record
from collectives._trace.tracks import events_of

# One event to a line, with its rank first: a rank's events can be found without parsing the rest.
_BETWEEN_EVENTS = b",\n"
_ENDING = b"\n]}\n"

_encode = json.JSONEncoder(separators=(",", ":")).encode


def write_trace(
    path: str | os.PathLike[str], records: Mapping[int, Sequence[Record]], job: str | None = None
) -> None:
    """Write each rank's records. Other ranks' calls stay, if the file is of the same `job`."""
    now = time.time_ns() // 1000
    about = {"format": FORMAT, "version": VERSION} | ({"job": job} if job else {})
    opening = f'{{"otherData":{_encode(about)},"traceEvents":[\n'.encode()
    lines = [
        _encode(event).encode()
        for rank in sorted(records)
        for event in events_of(rank, records[rank], now)
    ]
    if job is None or is_stream(path):
        write_file(path, opening, _BETWEEN_EVENTS.join(lines), _ENDING)
        return
    with _locked(path) as file:
        kept = _events_of_others(file, opening, records.keys())
        write_file(path, opening, _BETWEEN_EVENTS.join(kept + lines), _ENDING)


@contextmanager
def _locked(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """The file at `path`, which no other rank replaces during the block."""
    import fcntl

    while True:
        with open(path, "a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)  # until it is closed
            if os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                yield file
                return
            # The rank that held the lock has put a new file in its place.


def _events_of_others(file: BinaryIO, opening: bytes, ranks: Collection[int]) -> list[bytes]:
    file.seek(0)
    found = file.read() if file.read(len(opening)) == opening else b""
    if not found.endswith(_ENDING):
        return []
    found, own = found.removesuffix(_ENDING), tuple(b'{"rank":%d,' % rank for rank in ranks)
    if not any(prefix in found for prefix in own):
        return [found] if found else []
    return [line for line in found.split(_BETWEEN_EVENTS) if not line.startswith(own)]
