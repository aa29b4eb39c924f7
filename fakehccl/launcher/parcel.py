"""Pickles a function and its arguments as `multiprocessing` does for a spawned process.

Queues, locks and the memory of tensors then travel as descriptors and stay shared, and the
receiver loads the script anew, as `__mp_main__`.
"""

import io
import pickle
from collections.abc import Sequence
from multiprocessing import context, current_process, reduction, resource_tracker, spawn
from typing import Any

__tracebackhide__ = True

_inherited: list[int] = []


class _Descriptor:
    def __init__(self, index: int) -> None:
        self._index = index

    def detach(self) -> int:
        return _inherited[self._index]


class _Spawner:
    """What `multiprocessing` asks for descriptors while it pickles, in place of its `Popen`."""

    DupFd = _Descriptor

    def __init__(self) -> None:
        self.descriptors = [resource_tracker.getfd() or 0]

    def duplicate_for_child(self, descriptor: int) -> int:
        self.descriptors.append(descriptor)
        return len(self.descriptors) - 1


def pack(contents: object) -> tuple[bytes, list[int]]:
    spawner, file = _Spawner(), io.BytesIO()
    context.set_spawning_popen(spawner)  # type: ignore[arg-type]
    try:
        reduction.dump(spawn.get_preparation_data("rank"), file)
        reduction.dump(contents, file)
    finally:
        context.set_spawning_popen(None)
    return file.getvalue(), spawner.descriptors


def unpack(packed: bytes, descriptors: Sequence[int]) -> Any:
    _inherited[:] = descriptors
    # A tracker of its own would remove shared memory that the script still uses.
    resource_tracker._resource_tracker._fd = descriptors[0]  # type: ignore[attr-defined]
    file, process = io.BytesIO(packed), vars(current_process())
    process["_inheriting"] = True  # a manager's proxy asks this as it is rebuilt
    try:
        spawn.prepare(pickle.load(file))
        return pickle.load(file)
    finally:
        del process["_inheriting"]
