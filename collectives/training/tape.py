"""Reverse-mode differentiation over the kernels."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from collectives._calls.arrays import as_array
from collectives.kernels.computation import is_floating
from collectives.kernels.execution import Application
from collectives.sharding.array import Move, ShardedArray
from collectives.sharding.events import Listener
from collectives.sharding.parameter import Parameter, Read
from collectives.training.gradients import PendingGradient

Source = Parameter | ShardedArray
Gradients = dict[Any, ShardedArray]
_Step = Application | Move | Read


class Tape(Listener):
    """Records the kernels and redistributions inside its `with` block, to differentiate them.

    It keeps the arrays that it sees, so do not write into their shards before `gradients`.
    """

    def __init__(self) -> None:
        # Each step under its result, in order.
        self._steps: dict[ShardedArray, _Step] = {}

    def gradients(
        self,
        output: ShardedArray,
        sources: Iterable[Source] | None = None,
        *,
        output_gradient: Any = None,
    ) -> Gradients:
        """Return a dict from each source to the gradient of `output`, in that source's layout.

        `sources` are Parameters and ShardedArrays, by default all the floating Parameters that
        were consumed. Those on which `output` does not depend are left out. `output` is a scalar,
        unless `output_gradient` gives a weight for each element. Every rank calls this.
        """
        if not isinstance(output, ShardedArray):
            raise TypeError(f"the output must be a kernel's result, not {type(output).__name__}")
        if output not in self._steps:
            raise ValueError("this tape did not record the output; compute it in the `with` block")
        wanted = self._parameters() if sources is None else _checked_sources(sources)
        return resolve_all(self._backward(output, seed_for(output, output_gradient), wanted))

    def _notice(self, event: object) -> None:
        if isinstance(event, Application | Move):
            self._steps[event.result] = event
        elif isinstance(event, Read):
            # A value that scatter_update gave the parameter is on the tape already.
            self._steps.setdefault(event.value, event)

    def _parameters(self) -> list[Source]:
        read = (step.parameter for step in self._steps.values() if isinstance(step, Read))
        return [parameter for parameter in dict.fromkeys(read) if is_floating(parameter.dtype)]

    def _backward(
        self, output: ShardedArray, seed: ShardedArray, sources: list[Source]
    ) -> dict[Source, PendingGradient]:
        """Each source's gradient, not yet summed across ranks."""
        steps = self._steps_after(sources)
        live = {*sources, *steps}
        kept = set(sources)
        pending: dict[Source, PendingGradient] = {output: PendingGradient((seed,))}
        for result, step in reversed(steps.items()):
            if result not in pending:
                continue
            grad = pending[result] if result in kept else pending.pop(result)
            for x, term in zip(_inputs(step), _pull_back(step, grad), strict=True):
                if term is not None and x in live:
                    pending[x] = pending[x] + term if x in pending else term
        return {source: pending[source] for source in sources if source in pending}

    def _steps_after(self, sources: list[Source]) -> dict[ShardedArray, _Step]:
        """The steps whose results depend on a source. No others need a backward function."""
        live = set(sources)
        steps = {}
        for result, step in self._steps.items():
            if is_floating(result.dtype) and not live.isdisjoint(_inputs(step)):
                live.add(result)
                steps[result] = step
        return steps


def resolve_all(pending: dict[Source, PendingGradient]) -> Gradients:
    """Sum each gradient across ranks, into the layout of its source."""
    return {
        source: gradient.resolve(
            (source._placed if isinstance(source, Parameter) else source).layout
        )
        for source, gradient in pending.items()
    }


def seed_for(output: ShardedArray, given: Any) -> ShardedArray:
    """The gradient with which the backward pass starts."""
    if not is_floating(output.dtype):
        raise TypeError(f"only a floating output has gradients, and this one is {output.dtype}")
    if given is None and output.shape:
        raise ValueError(
            f"the output has shape {output.shape}; reduce it to a scalar with kernels.sum or "
            "kernels.mean, or pass output_gradient="
        )
    seed = (
        given
        if isinstance(given, ShardedArray)
        else as_array(1 if given is None else given, "output_gradient")
    )
    if seed.shape != output.shape:
        raise ValueError(
            f"output_gradient has shape {seed.shape}, but the output has {output.shape}"
        )
    if isinstance(seed, ShardedArray):
        if seed.dtype != output.dtype:
            raise TypeError(f"output_gradient is {seed.dtype}, but the output is {output.dtype}")
        return seed
    whole = seed.astype(output.dtype) if isinstance(seed, np.ndarray) else seed
    return ShardedArray.from_global(output.comm, whole, output.layout._resolved)


def _checked_sources(sources: Iterable[Source]) -> list[Source]:
    if isinstance(sources, Parameter | ShardedArray):
        raise TypeError("sources must be a list; write [x] for one")
    given = list(sources)
    for source in given:
        if not isinstance(source, Parameter | ShardedArray):
            raise TypeError(
                f"a source is a Parameter or a ShardedArray, not {type(source).__name__}"
            )
        if not is_floating(source.dtype):
            raise TypeError(f"only floating arrays have gradients, not {source}")
    return given


def _inputs(step: _Step) -> tuple[Source, ...]:
    if isinstance(step, Application):
        return step.inputs
    return (step.source if isinstance(step, Move) else step.parameter,)


def _pull_back(step: _Step, grad: PendingGradient) -> list[PendingGradient | None]:
    if not isinstance(step, Application):
        # The values are the same, and a gradient moves only when a kernel needs it.
        return [grad]
    terms = step.gradients(grad.dense(step.result.layout))
    gradients = [None if term is None else PendingGradient((term,)) for term in terms]
    if gradients[0] is not None and (reads := step.rows_read()) is not None:
        gradients[0] = PendingGradient(gradients[0].terms, (reads,))
    return gradients
