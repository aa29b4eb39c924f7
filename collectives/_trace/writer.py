"""Writes a trace file, to which the other ranks of a job can add their own calls."""

import json
import os
import time
from collections.abc import Collection, Mapping, Sequence
from typing import BinaryIO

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
    if job is None:
        with open(path, "wb") as file:
            _write(file, opening, lines)
        return
    import fcntl

    with open(path, "a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # until it is closed
        _merge(file, opening, lines, records.keys())


def _merge(file: BinaryIO, opening: bytes, lines: list[bytes], ranks: Collection[int]) -> None:
    file.seek(0)
    found = file.read() if file.read(len(opening)) == opening else b""
    own = tuple(b'{"rank":%d,' % rank for rank in ranks)
    if not found.endswith(_ENDING):
        file.truncate(0)
        _write(file, opening, lines)
    elif any(prefix in found for prefix in own):
        events = found.removesuffix(_ENDING).split(_BETWEEN_EVENTS)
        file.truncate(0)
        _write(file, opening, [line for line in events if not line.startswith(own)] + lines)
    else:
        file.truncate(file.tell() - len(_ENDING))
        _write(file, _BETWEEN_EVENTS, lines)


def _write(file: BinaryIO, opening: bytes, lines: list[bytes]) -> None:
    file.writelines([opening, _BETWEEN_EVENTS.join(lines), _ENDING])
