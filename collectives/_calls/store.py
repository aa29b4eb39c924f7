"""A key-value store that the ranks of a job share, as frameworks want beside their groups.

Backends carry it over their own connections, so no port is opened for it, and a wait for a key
takes part in deadlock reports. One `Table` holds a job's data; each rank reaches it by a `Store`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any


class Store(ABC):
    """One rank's access to its job's `Table`."""

    @abstractmethod
    def ask(self, operation: str, *arguments: Any) -> Any:
        """Call the table's method of that name. Arguments are strings, bytes, ints and lists."""

    @abstractmethod
    def wait(self, keys: Sequence[str]) -> None:
        """Block until all of `keys` are set. Raise, as a call does, if they never can be."""


class Table:
    """The operations are those of PyTorch's stores, with the same results."""

    OPERATIONS = frozenset({"set", "get", "has", "add", "append", "compare_set", "delete", "keys"})

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}

    def apply(self, operation: str, *arguments: Any) -> Any:
        if operation not in self.OPERATIONS:
            raise ValueError(f"a store has no operation {operation!r}")
        return getattr(self, operation)(*arguments)

    def set(self, key: str, value: bytes) -> None:
        self._values[key] = value

    def get(self, key: str) -> bytes | None:
        return self._values.get(key)

    def has(self, keys: Sequence[str]) -> bool:
        return all(key in self._values for key in keys)

    def add(self, key: str, amount: int) -> int | None:
        """The new count, or None if the key holds something that is no number."""
        try:
            total = int(self._values.get(key, b"0")) + amount
        except ValueError:
            return None
        self._values[key] = b"%d" % total
        return total

    def append(self, key: str, value: bytes) -> None:
        self._values[key] = self._values.get(key, b"") + value

    def compare_set(self, key: str, expected: bytes, desired: bytes) -> bytes:
        if self._values.get(key, b"") == expected:
            self._values[key] = desired
        return self._values.get(key, expected)

    def delete(self, key: str) -> bool:
        return self._values.pop(key, None) is not None

    def keys(self, prefix: str) -> list[str]:
        return [key for key in self._values if key.startswith(prefix)]


def describe_wait(keys: Sequence[str]) -> str:
    """What a deadlock report says of a rank that waits for `keys`."""
    names = (key.rpartition("\0")[2] for key in keys)  # a prefix of ours ends in that character
    return f"waits for {', '.join(map(repr, names))} in the store"
