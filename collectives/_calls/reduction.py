"""The one definition of a reduction, shared by every backend."""

from collections.abc import Sequence

import numpy as np

from collectives._calls.arrays import Array, clear_padding

# On bool, numpy's add and maximum are `or`, and its multiply and minimum are `and`.
_UFUNCS: dict[str | None, np.ufunc] = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def fold(parts: Sequence[Array], op: str | None, out: Array) -> None:
    """Reduce `parts` from left to right, in their dtype, into `out`.

    `out` may be the first or the second part, and must not overlap a later one.
    """
    ufunc = _UFUNCS[op]
    if len(parts) == 1:
        out[...] = parts[0]
    else:
        with np.errstate(all="ignore"):
            ufunc(parts[0], parts[1], out=out)
            for part in parts[2:]:
                ufunc(out, part, out=out)
            if op == "avg":
                divide(out, len(parts))
    if out.itemsize > 8:
        clear_padding(out)


def divide(total: Array, size: int) -> None:
    """Turn a sum into the average, in place."""
    if total.itemsize == 2:  # a 16-bit float cannot hold every size exactly
        total[...] = total.astype(np.float32) / np.float32(size)
    else:
        np.divide(total, total.dtype.type(size), total)
