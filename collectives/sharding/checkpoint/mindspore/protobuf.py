"""Just enough of protobuf's wire format for MindSpore's two kinds of file.

The protobuf library would need MindSpore's schemas, and would copy a whole checkpoint into memory
to give one slice of it. Here a field is a view into the mapped file.
"""

from collections import defaultdict
from typing import Any

_VARINT, _BYTES = 0, 2


def fields(message: memoryview) -> defaultdict[int, list[Any]]:
    """The values of each field, by its number: integers, or views of nested bytes."""
    found: defaultdict[int, list[Any]] = defaultdict(list)
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        if key & 7 not in (_VARINT, _BYTES) or key < 8:
            raise ValueError("it is not in MindSpore's protobuf format, or it is encrypted")
        value, at = _varint(message, at)
        if key & 7 == _VARINT:
            found[key >> 3].append(value - 2**64 if value >= 2**63 else value)
            continue
        if at + value > len(message):
            raise ValueError("it ends in the middle of a field")
        found[key >> 3].append(message[at : at + value])
        at += value
    return found


def _varint(message: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError("it ends in the middle of a number")
