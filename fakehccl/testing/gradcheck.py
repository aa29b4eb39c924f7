"""Checking a gradient against finite differences."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MOST_ELEMENTS = 1024


def wrong_slope(
    fn: Callable[..., Any],
    inputs: Sequence[NDArray[Any]],
    position: int,
    weights: NDArray[Any],
    gradient: NDArray[Any],
) -> str | None:
    """Say where `gradient` is not that of `sum(weights * fn(*inputs))` in one float64 input.

    Anything between the slopes to the left and to the right passes, so a kink such as relu's at 0
    is no failure. Of a large input, a fixed sample of the elements is tried.
    """
    x = inputs[position]
    centre = np.array(fn(*inputs))
    eps = float(np.spacing(np.ones((), float if centre.dtype.kind in "biu" else centre.dtype)))
    finite = np.isfinite(centre)
    values, scales = centre[finite].astype(float), weights[finite]
    sizes = np.abs(values * scales)
    relative_step = eps ** (3 / 8)
    slack = 10 * relative_step * float(np.abs(gradient[np.isfinite(gradient)]).max(initial=0))

    def slope(where: tuple[int, ...], step: float) -> tuple[float, float]:
        """A one-sided slope, and a bound on its rounding error."""
        moved = x.copy()
        moved[where] += step
        change = np.asarray(fn(*inputs[:position], moved, *inputs[position + 1 :]))[finite] - values
        rounding = 8 * eps * (sizes[change != 0].sum() + sizes.max(initial=0))
        return float((change * scales).sum() / step), float(rounding / abs(step))

    for flat in np.sort(np.random.default_rng(0).permutation(x.size)[:_MOST_ELEMENTS]):
        where = tuple(int(index) for index in np.unravel_index(flat, x.shape))
        step = relative_step * max(1, abs(x[where]))
        with np.errstate(all="ignore"):  # a step may leave the function's domain
            (left, left_error), (right, right_error) = slope(where, -step), slope(where, step)
        margin = slack + left_error + right_error
        is_between = min(left, right) - margin <= gradient[where] <= max(left, right) + margin
        if np.isfinite(left + right) and not is_between:
            return (
                f"it gives {gradient[where]:.5g} at index {where}, "
                f"but finite differences give {(left + right) / 2:.5g}"
            )
    return None
