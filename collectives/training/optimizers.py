"""Optimisers. Each rank updates its own shards, and keeps the moments of those alone."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from collectives._calls.arrays import Array
from collectives.kernels.computation import is_floating, widened
from collectives.kernels.shards import laid_out
from collectives.placeholder import Placeholder
from collectives.sharding.array import ShardedArray
from collectives.sharding.layouts.layout import Layout
from collectives.sharding.parameter import Parameter
from collectives.training.gradients import SparseGradient


class _Optimizer:
    lr: float

    def __init__(self, parameters: Iterable[Parameter], lr: float) -> None:
        if isinstance(parameters, Parameter):
            raise TypeError("parameters must be a list; write [w] for one")
        given = list(parameters)
        for parameter in given:
            if not isinstance(parameter, Parameter) or not is_floating(parameter.dtype):
                raise TypeError(f"an optimiser updates floating Parameters, not {parameter!r}")
        self._parameters = list(dict.fromkeys(given))
        self.lr = _checked("lr", lr)

    def step(self, gradients: Mapping[Any, ShardedArray]) -> None:
        """Update each parameter that has a gradient. Every rank calls this.

        In a dry run a parameter whose update depends on other ranks keeps its values.
        """
        if not isinstance(gradients, Mapping):
            kind = type(gradients).__name__
            raise TypeError(f"step needs a dict from parameters to gradients, not {kind}")
        if strays := [key for key in gradients if not isinstance(key, Parameter | ShardedArray)]:
            raise TypeError(f"step needs a dict whose keys are Parameters, not {strays[0]!r}")
        placed = [p for p in self._parameters if p in gradients and p.layout is not None]
        for parameter in placed:
            _check_gradient(parameter, gradients[parameter])
        for parameter in placed:
            updated = self._updated(
                parameter, laid_out(gradients[parameter], parameter._placed.layout)
            )
            if updated is not None:
                parameter.local = np.asarray(updated).astype(parameter.dtype)

    def _updated(self, parameter: Parameter, gradient: ShardedArray) -> Array | None:
        """This rank's new shard, or None if it has none to update."""
        raise NotImplementedError


class SGD(_Optimizer):
    """Plain gradient descent: `w -= lr * gradient`."""

    def _updated(self, parameter: Parameter, gradient: ShardedArray) -> Array | None:
        if not _have_values(parameter, gradient):
            return None
        return widened(parameter.local) - self.lr * widened(gradient.local)


@dataclass
class _Moments:
    first: Array
    second: Array
    steps: int = 0


class _Adaptive(_Optimizer):
    """What Lamb takes from Adam."""

    def __init__(
        self, parameters: Iterable[Parameter], lr: float, beta1: float, beta2: float, eps: float
    ) -> None:
        super().__init__(parameters, lr)
        self._betas = _checked("beta1", beta1, below=1), _checked("beta2", beta2, below=1)
        self._eps = _checked("eps", eps)
        self._moments: dict[Parameter, _Moments] = {}

    def _direction(self, parameter: Parameter, gradient: ShardedArray, rows: Any = ...) -> Any:
        """Advance the moments of `rows`, and return Adam's step for them at a rate of 1."""
        (beta1, beta2), grad = self._betas, widened(gradient.local)
        if parameter not in self._moments:
            self._moments[parameter] = _Moments(np.zeros_like(grad), np.zeros_like(grad))
        moments = self._moments[parameter]
        moments.steps += 1
        moments.first[rows] = beta1 * moments.first[rows] + (1 - beta1) * grad[rows]
        moments.second[rows] = beta2 * moments.second[rows] + (1 - beta2) * np.square(grad[rows])
        first = moments.first[rows] / (1 - beta1**moments.steps)
        second = moments.second[rows] / (1 - beta2**moments.steps)
        return first / (np.sqrt(second) + self._eps)


class LazyAdam(_Adaptive):
    """Adam (Kingma and Ba, 2015), lazy where a gradient is sparse.

    Rows of an embedding table that were not looked up keep their values and their moments.
    """

    def __init__(
        self,
        parameters: Iterable[Parameter],
        lr: float = 1e-3,
        *,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
    ) -> None:
        super().__init__(parameters, lr, beta1, beta2, eps)

    def _updated(self, parameter: Parameter, gradient: ShardedArray) -> Array | None:
        reads = [gradient.reads] if isinstance(gradient, SparseGradient) else []
        if not _have_values(parameter, gradient, *reads):
            return None
        rows = reads[0].local > 0 if reads else ...
        weights = widened(parameter.local).copy()
        weights[rows] -= self.lr * self._direction(parameter, gradient, rows)
        return weights


class Lamb(_Adaptive):
    """LAMB (You et al., 2020): Adam's step, scaled to `lr` times the norm of the parameter.

    The norms are those of the whole parameter, so a step costs an all-reduce for each that is cut.
    Where either norm is 0, the step is not scaled.
    """

    def __init__(
        self,
        parameters: Iterable[Parameter],
        lr: float,
        *,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(parameters, lr, beta1, beta2, eps)
        self._weight_decay = _checked("weight_decay", weight_decay)

    def _updated(self, parameter: Parameter, gradient: ShardedArray) -> Array | None:
        if not _have_values(parameter, gradient):
            _whole_norms(parameter, None)  # the other ranks make this call, so a dry run shows it
            return None
        weights = widened(parameter.local)
        direction = self._direction(parameter, gradient) + self._weight_decay * weights
        if (norms := _whole_norms(parameter, (weights, direction))) is None:
            return None
        trust = norms[0] / norms[1] if min(norms) > 0 else 1.0
        return np.asarray(weights - self.lr * trust * direction)


def _whole_norms(parameter: Parameter, shards: tuple[Array, Array] | None) -> list[float] | None:
    """The norms of two arrays that are cut as `parameter` is, if this rank can know them."""
    comm, layout = parameter.comm, parameter._placed.layout
    dtype = np.result_type(parameter.dtype, np.float32)
    squares: Array | Placeholder | None = None
    if shards is not None:
        squares = np.array([np.square(shard).sum() for shard in shards], dtype)
    elif comm.rank in layout.mesh:
        squares = Placeholder((2,), dtype)
    # Only the axes that cut the parameter: along the others, ranks hold copies of one shard.
    terms = Layout(layout.mesh, [None], partial=[a for axes in layout.cut_axes for a in axes])
    pending = ShardedArray.from_local(comm, squares, (2,), terms, dtype=dtype)
    total = laid_out(pending, Layout(layout.mesh, [None])).local
    return [math.sqrt(each) for each in total] if isinstance(total, np.ndarray) else None


def _have_values(*arrays: Parameter | ShardedArray) -> bool:
    return all(isinstance(x.local, np.ndarray) for x in arrays)


def _check_gradient(parameter: Parameter, gradient: object) -> None:
    if not isinstance(gradient, ShardedArray):
        kind = type(gradient).__name__
        raise TypeError(f"the gradient of {parameter.name!r} must be a ShardedArray, not {kind}")
    if gradient.shape != parameter.shape:
        raise ValueError(
            f"{parameter.name!r} has shape {parameter.shape}, but its gradient has {gradient.shape}"
        )


def _checked(name: str, value: float, below: float = math.inf) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 <= float(value) < below:
        raise ValueError(f"{name} must be at least 0 and below {below}, not {value}")
    return float(value)
