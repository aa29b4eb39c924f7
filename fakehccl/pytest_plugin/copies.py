"""Copies the parts of a fixture's value that a process would have to itself."""

import copy
import random
import sys
from typing import Any

import numpy as np

from collectives._calls.arrays import Array

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def own_copy(value: Any, copies: dict[int, Any]) -> Any:
    """Copy arrays, random generators, and the lists, tuples and dicts that hold them.

    All else is given back as it is. `copies` is by id, so what was one object stays one.
    """
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, np.memmap | random.SystemRandom):
        return value  # processes share these too
    result: Any
    if isinstance(value, np.ndarray):
        result = _copy_array(value)
    elif isinstance(value, _GENERATORS):
        result = copy.deepcopy(value)
    elif (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        result = copy.deepcopy(value) if value.is_leaf else value.clone()
    elif isinstance(value, list | tuple | dict):
        copies[id(value)] = value  # it may hold itself
        result = _copy_container(value, copies)
    else:
        return value
    copies[id(value)] = result
    return result


def _copy_container(container: Any, copies: dict[int, Any]) -> Any:
    items = container.items() if isinstance(container, dict) else enumerate(container)
    changed = {key: new for key, old in items if (new := own_copy(old, copies)) is not old}
    if not changed:
        return container
    if isinstance(container, tuple):
        build = getattr(container, "_make", type(container))
        return build(changed.get(index, old) for index, old in enumerate(container))
    result = copy.copy(container)
    for key, new in changed.items():
        result[key] = new
    return result


def _copy_array(array: Array) -> Array:
    """Strides and the read-only flag are kept: they may be the very thing under test."""
    if array.flags.forc or array.dtype.hasobject or type(array) is not np.ndarray:
        result = copy.deepcopy(array)
    else:
        reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
        memory = np.empty(sum(map(abs, reaches)) + array.itemsize, np.uint8)
        start = -sum(reach for reach in reaches if reach < 0)
        result = np.ndarray(array.shape, array.dtype, memory, start, array.strides)
        result[...] = array
    result.flags.writeable = array.flags.writeable
    return result
