"""Checking a tape's gradients against a plain numpy function, from inside a rank."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from collectives.sharding import Parameter, ShardedArray

__tracebackhide__ = True

_DIRECTIONS = 3
_STEP = 1e-6


def check_gradients(
    plain: Callable[..., Any],
    sources: list[Parameter] | list[ShardedArray],
    gradients: Mapping[Any, ShardedArray],
    *,
    rtol: float = 1e-4,
) -> None:
    """Assert that `gradients` are those of the scalar `plain(*wholes)`. Every rank calls this.

    `plain` is the model on one device: it gets each of `sources` as a whole float64 array. Each
    gradient is compared with finite differences in a few random directions, so that a check costs
    a few calls of `plain` whatever the size. A source that `gradients` lacks must have no effect.

        check_gradients(lambda w: np.tanh(x @ w).sum(), [w], tape.gradients(loss))
    """
    wholes = [source.to_global().astype(float) for source in sources]
    rng = np.random.default_rng(0)
    for index, (source, whole) in enumerate(zip(sources, wholes, strict=True)):
        found = gradients[source].to_global().astype(float) if source in gradients else 0 * whole
        for direction in rng.standard_normal((_DIRECTIONS, *whole.shape)):
            up, down = (
                float(plain(*wholes[:index], whole + step * direction, *wholes[index + 1 :]))
                for step in (_STEP, -_STEP)
            )
            given, measured = (found * direction).sum(), (up - down) / (2 * _STEP)
            rounding = 64 * np.spacing(abs(up)) / _STEP
            if not abs(given - measured) <= rtol * np.linalg.norm(found) + rounding:
                raise AssertionError(
                    f"the gradient of source {index}, {source}, is wrong: in a random direction "
                    f"it gives a slope of {given:.6g}, but finite differences give {measured:.6g}"
                )
