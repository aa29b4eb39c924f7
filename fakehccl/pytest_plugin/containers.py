"""Gives each rank its own contents of the plain dicts, lists and sets that fixtures hold.

They are changed in place, and not copied. A fixture often keeps its container elsewhere too, as a
library's settings or behind a spy's `append`, and a copy would no longer see those.
"""

from __future__ import annotations

import operator
from typing import Any

from fakehccl.runtime.engines.swap import ProcessState

_Contents = dict[int, Any]
"""Shallow copies, by the id of their container."""


class Containers(ProcessState):
    def __init__(self) -> None:
        self._originals: dict[int, tuple[Any, Any]] = {}

    def adopt(self, container: Any) -> None:
        """Every rank starts from what it holds when it is first adopted."""
        if id(container) not in self._originals:
            self._originals[id(container)] = container, container.copy()

    def restore(self) -> None:
        self.install({})

    def capture(self, installed: _Contents | None) -> _Contents:
        return {key: container.copy() for key, (container, _) in self._originals.items()}

    def install(self, saved: _Contents) -> None:
        for key, (container, original) in self._originals.items():
            contents = saved.get(key, original)
            if not _are_same(container, contents):  # a rank may be in the middle of a loop over it
                container.clear()
                container.extend(contents) if type(container) is list else container.update(
                    contents
                )


def _are_same(one: Any, other: Any) -> bool:
    if type(one) is set:
        return bool(one == other)
    if len(one) != len(other) or not all(map(operator.is_, one, other)):
        return False
    return type(one) is list or all(map(operator.is_, one.values(), other.values()))
