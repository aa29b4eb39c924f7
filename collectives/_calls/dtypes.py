"""The dtypes that a communicator moves."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

__tracebackhide__ = True

NUMPY_DTYPES: frozenset[np.dtype[Any]] = frozenset(
    map(np.dtype, "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"])
)

USE_SUPPORTED = "use bool, integers, floats (float16 and bfloat16 too) or complex"


def bfloat16() -> np.dtype[Any]:
    import ml_dtypes  # can take longer to load than numpy, so only programs that need it pay

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ == "bfloat16"


def is_supported(dtype: np.dtype[Any]) -> bool:
    return dtype in NUMPY_DTYPES or is_bfloat16(dtype)


def as_dtype(dtype: DTypeLike | None) -> np.dtype[Any]:
    """A supported dtype, in this machine's byte order."""
    if dtype is None:  # numpy would take it for float64
        raise TypeError(f"dtype=None is not a dtype; {USE_SUPPORTED}")
    if isinstance(dtype, str) and dtype == "bfloat16":
        return bfloat16()
    try:
        checked = native(np.dtype(dtype))
    except TypeError:
        raise TypeError(f"dtype={dtype!r} is not a numpy dtype; {USE_SUPPORTED}") from None
    if not is_supported(checked):
        raise TypeError(f"dtype={checked} is not supported; {USE_SUPPORTED}")
    return checked


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")
