"""MPI's predefined ops on arrays. Ranks are folded in order, as `collectives.fold` does."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from collectives._calls.arrays import Array


def _locate(is_better: Callable[..., Any]) -> Callable[[Array, Array], Array]:
    def combine(a: Array, b: Array) -> Array:
        is_tie = (a["f0"] == b["f0"]) & (b["f1"] < a["f1"])
        return np.where(is_better(b["f0"], a["f0"]) | is_tie, b, a)

    return combine


KERNELS: dict[str, tuple[Callable[[Array, Array], Array], str]] = {
    "MAX": (np.maximum, "iuf"),
    "MIN": (np.minimum, "iuf"),
    "SUM": (np.add, "iufc"),
    "PROD": (np.multiply, "iufc"),
    "LAND": (np.logical_and, "iub"),
    "LOR": (np.logical_or, "iub"),
    "LXOR": (np.logical_xor, "iub"),
    "BAND": (np.bitwise_and, "iu"),
    "BOR": (np.bitwise_or, "iu"),
    "BXOR": (np.bitwise_xor, "iu"),
    "MAXLOC": (_locate(np.greater), "V"),
    "MINLOC": (_locate(np.less), "V"),
}
"""Each with the kinds of dtype on which MPI defines it."""


def fold_parts(op: str, dtype: str, parts: Sequence[bytes]) -> bytes:
    total: Array = np.frombuffer(parts[0], dtype)
    with np.errstate(all="ignore"):
        for part in parts[1:]:
            total = KERNELS[op][0](total, np.frombuffer(part, dtype)).astype(dtype, copy=False)
    return total.tobytes()
