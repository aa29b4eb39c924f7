"""Sizes and times, as people read them."""

import numpy as np


def format_bytes(nbytes: float) -> str:
    """`512 B` or `1.5 MiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{_rounded(nbytes, 3)} {unit}"
        nbytes /= 1024
    return f"{_rounded(nbytes, 3)} TiB"


def format_seconds(seconds: float) -> str:
    """`26.4 us` or `1.2 s`."""
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{_rounded(seconds * scale, 4)} {unit}"


def _rounded(number: float, digits: int) -> str:
    """To that many significant digits, but never short of the decimal point."""
    digits = max(digits, len(str(int(number))))
    return np.format_float_positional(float(number), digits, fractional=False, trim="-")
