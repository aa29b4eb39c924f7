"""The dtypes that a communicator moves."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

__tracebackhide__ = True

BFLOAT16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)

SUPPORTED: frozenset[np.dtype[Any]] = frozenset(
    {BFLOAT16, *map(np.dtype, "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"])}
)

USE_SUPPORTED = "use bool, integers, floats (float16 and bfloat16 too) or complex"


def as_dtype(dtype: DTypeLike | None) -> np.dtype[Any]:
    """A supported dtype, in this machine's byte order."""
    if dtype is None:  # numpy would take it for float64
        raise TypeError(f"dtype=None is not a dtype; {USE_SUPPORTED}")
    try:
        checked = native(np.dtype(dtype))
    except TypeError:
        raise TypeError(f"dtype={dtype!r} is not a numpy dtype; {USE_SUPPORTED}") from None
    if checked not in SUPPORTED:
        raise TypeError(f"dtype={checked} is not supported; {USE_SUPPORTED}")
    return checked


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")
