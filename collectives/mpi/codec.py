"""The format of control messages between processes: JSON, which cannot run code as pickle can.

A container travels as a list whose first item names its type. Besides the built-in containers,
only classes passed to `register` can be built, and only from their fields.
"""

import base64
import dataclasses
import enum
import json
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from collectives._calls.dtypes import as_dtype
from collectives._diagnostics.deadlock import Elsewhere, Failed, Returned
from collectives.call import Call, Launch
from collectives.errors import DeadlockError, MismatchError

T = TypeVar("T", bound=type)

_COLLECTIONS = (list, tuple, set, frozenset)
_builders: dict[str, Callable[[list[Any]], Any]] = {
    **{kind.__name__: kind for kind in _COLLECTIONS},
    "dict": lambda items: dict(zip(items[::2], items[1::2], strict=True)),
    "bytes": lambda items: base64.b64decode(*items),
    "dtype": lambda items: as_dtype(*items),
}
_names: dict[type, str] = {kind: kind.__name__ for kind in _COLLECTIONS}


def register(kind: T) -> T:
    """Let a named tuple, dataclass, enum or exception travel. It may be used as a decorator."""
    name = _names[kind] = f"{kind.__module__}.{kind.__qualname__}"
    if dataclasses.is_dataclass(kind):
        fields = [field.name for field in dataclasses.fields(kind)]
        _builders[name] = lambda items: kind(**dict(zip(fields, items, strict=True)))
    else:
        _builders[name] = lambda items: kind(*items)
    return kind


def encode(value: object) -> bytes:
    return json.dumps(_flatten(value), separators=(",", ":")).encode()


def decode(payload: bytes | bytearray) -> Any:
    """The value that was encoded. Trailing spaces are ignored."""
    return _build(json.loads(payload))


def _flatten(value: Any) -> Any:
    if (name := _names.get(type(value))) is not None:
        return [name, *map(_flatten, _parts(value))]
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, np.integer):
        return int(value)
    if isinstance(value, tuple) and not hasattr(value, "_fields"):
        return _flatten(tuple(value))
    if isinstance(value, dict):
        return ["dict", *(_flatten(part) for item in value.items() for part in item)]
    if isinstance(value, bytes | bytearray):
        return ["bytes", base64.b64encode(value).decode()]
    if isinstance(value, np.dtype):
        return ["dtype", value.name]
    raise TypeError(f"a {type(value).__qualname__} cannot be part of a control message")


def _parts(value: Any) -> Any:
    if isinstance(value, _COLLECTIONS):
        return value
    if isinstance(value, enum.Enum):
        return [value.value]
    if isinstance(value, BaseException):
        return value.args
    return [getattr(value, field.name) for field in dataclasses.fields(value)]


def _build(flat: Any) -> Any:
    if not isinstance(flat, list):
        return flat
    name, *items = flat
    if name not in _builders:
        raise ValueError(
            f"a control message holds an unknown type, {name!r}; "
            "install the same release of fakehccl on every host"
        )
    return _builders[name]([_build(item) for item in items])


for _kind in (Call, DeadlockError, Elsewhere, Failed, Launch, MismatchError, Returned):
    register(_kind)
