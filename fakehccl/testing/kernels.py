"""Checking a kernel against itself on whole arrays, under every valid strategy."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import fakehccl
from collectives import Communicator
from collectives._calls.arrays import Array
from collectives._diagnostics.format import join_words
from collectives.kernels import Kernel
from collectives.kernels.computation import Computation, RankBoxes, is_floating, likely_dtype
from collectives.kernels.rules.rule import Rule, Shape, Strategy
from collectives.kernels.rules.strategy import cuts_by_factor
from collectives.kernels.shards import read_only
from collectives.sharding.array import replicated
from collectives.training import Tape
from fakehccl.testing.comparison import Share, first_difference
from fakehccl.testing.gradcheck import wrong_slope

__tracebackhide__ = True

_MOST_STRATEGIES = 10_000


def check_kernel(
    kernel: Kernel,
    *arrays: ArrayLike,
    size: int = 4,
    plain: Callable[..., Any] | None = None,
    finite_differences: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    **attrs: Any,
) -> list[Strategy]:
    """Assert that every valid strategy on `size` ranks gives the unsharded values and gradients.

    The unsharded values are those of `plain(*arrays, **attrs)`, or by default of the kernel's own
    function on the whole arrays. Its backward function, if it has one, gives the unsharded
    gradients, and must itself agree with finite differences unless those are turned off.

    Tolerances are those of `check_sharded`. Returns the strategies that were run, and warns of
    any dim that the rule allows to be cut but that none of them cuts.
    """
    if not isinstance(kernel, Kernel):
        raise TypeError(f"{kernel!r} is not a kernel; make one of it with kernels.define")
    inputs = [read_only(np.asarray(array, order="C")) for array in arrays]
    shapes = [x.shape for x in inputs]
    whole = _Unsharded(kernel._computation(shapes, attrs))
    strategies = kernel.strategies(shapes, size, **attrs)
    _check_count(kernel.__name__, len(strategies), size)

    output = whole.output(inputs)
    expected = {"the output": output if plain is None else np.asarray(plain(*inputs, **attrs))}
    weights, sources = None, whole.differentiable(inputs, output)
    if sources:
        # Unequal weights, or a gradient that landed on the wrong element could pass.
        weights = np.random.default_rng(0).standard_normal(output.shape).astype(output.dtype)
        gradients = whole.gradients(weights, inputs, sources)
        expected |= {f"the gradient of {whole.name_of(i)}": gradients[i] for i in sources}
        if finite_differences:
            whole.check_slopes(weights, inputs, sources)

    def on_rank(comm: Communicator, strategy: Strategy) -> list[Share | None]:
        operands = [replicated(comm, x) for x in inputs]
        with Tape() as tape:
            results = [kernel(*operands, strategy=strategy, **attrs)]
        if sources:
            wanted = [operands[index] for index in sources]
            results += tape.gradients(results[0], wanted, output_gradient=weights).values()
        return [Share.of(result) for result in results]

    for strategy in strategies:
        try:
            by_rank = fakehccl.run(on_rank, size, args=(strategy,))
        except Exception as error:
            error.add_note(f"check_kernel was trying strategy {strategy}.")
            raise
        for (what, values), shares in zip(
            expected.items(), zip(*by_rank, strict=True), strict=True
        ):
            if difference := first_difference(shares, values, rtol, atol):
                raise AssertionError(_verdict(whole.computation.rule, strategy, what, difference))
    _warn_of_uncut(whole.computation.rule, strategies, size)
    return strategies


@dataclass(frozen=True)
class _Unsharded:
    """A kernel's local functions on whole arrays, with no layout and no communicator."""

    computation: Computation

    def name_of(self, index: int) -> str:
        return self.computation.rule.inputs[index].name

    def output(self, inputs: Sequence[Array]) -> Array:
        """The result, once it has the dtype that a rank with no values would assume."""
        rule, declared = self.computation.rule, self.computation.dtype
        assumed = (declared or likely_dtype)(*(x.dtype for x in inputs))
        result = self._checked(self._forward(*inputs), rule.output.shape, "result")
        if declared is None and result.dtype != assumed:
            raise AssertionError(
                f"{rule.kernel} returns {result.dtype}, but a dry run would assume {assumed}; "
                f"pass dtype={result.dtype.name!r} to kernels.define"
            )
        return result.astype(assumed)

    def differentiable(self, inputs: Sequence[Array], output: Array) -> list[int]:
        """The positions of the inputs that have a gradient."""
        if self.computation.backward is None or not is_floating(output.dtype):
            return []
        return [index for index, x in enumerate(inputs) if is_floating(x.dtype)]

    def gradients(
        self, weights: Array, inputs: Sequence[Array], sources: Sequence[int]
    ) -> dict[int, Array]:
        assert self.computation.backward is not None
        given = self._located(self.computation.backward)(read_only(weights), *inputs)
        return {
            i: self._checked(
                np.zeros_like(inputs[i]) if given[i] is None else given[i],
                inputs[i].shape,
                f"gradient for {self.name_of(i)}",
            )
            for i in sources
        }

    def check_slopes(self, weights: Array, inputs: Sequence[Array], sources: Sequence[int]) -> None:
        """Compare the backward function with the forward one, in float64."""
        wide = [x.astype(float) if is_floating(x.dtype) else x for x in inputs]
        weights = weights.astype(float)
        for index, gradient in self.gradients(weights, wide, sources).items():
            if problem := wrong_slope(self._forward, wide, index, weights, gradient):
                raise AssertionError(
                    f"{self.computation.rule.kernel}'s backward function is wrong even unsharded: "
                    f"for {self.name_of(index)} {problem}"
                )

    @property
    def _forward(self) -> Callable[..., Any]:
        return self._located(self.computation.forward)

    def _located(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        if not self.computation.wants_boxes:
            return fn
        terms = (*self.computation.rule.inputs, self.computation.rule.output)
        *inputs, output = (tuple(slice(0, length) for length in term.shape) for term in terms)
        return partial(fn, boxes=RankBoxes(tuple(inputs), output))

    def _checked(self, value: Any, shape: Shape, what: str) -> Array:
        if value is None or np.shape(value) != shape:
            found = "is None" if value is None else f"has shape {np.shape(value)}"
            raise AssertionError(
                f"on whole arrays, {self.computation.rule.kernel}'s {what} {found}, "
                f"but by the rule it has shape {shape}"
            )
        return np.asarray(value)


def _check_count(kernel: str, count: int, size: int) -> None:
    if count == 0:
        raise ValueError(f"{kernel} has no valid strategy on {size} ranks; pass another size=")
    if count > _MOST_STRATEGIES:
        raise ValueError(
            f"{kernel} has {count:,} strategies on {size} ranks, past the limit of "
            f"{_MOST_STRATEGIES:,}; pass a smaller size="
        )


def _verdict(rule: Rule, strategy: Strategy, what: str, difference: str) -> str:
    text = f"under strategy {strategy}, {rule.kernel} is wrong in {what}:\n  {difference}"
    if cut := _cut_factors(rule, strategy):
        text += f"\nThat strategy cuts {join_words(cut)}. "
        text += "If the function needs all of a factor, name it in whole=."
    return text


def _cut_factors(rule: Rule, strategy: Strategy) -> list[str]:
    return [factor for factor, count in cuts_by_factor(rule, strategy).items() if count > 1]


def _warn_of_uncut(rule: Rule, strategies: Sequence[Strategy], size: int) -> None:
    """A sweep says nothing of a factor that it never cut, and a pass would hide that."""
    tried = {factor for strategy in strategies for factor in _cut_factors(rule, strategy)}
    places = [rule.dims_of(f)[0] for f in rule.factors if f not in {*tried, *dict(rule.whole)}]
    untried = [f"{t.label(dim)} (length {t.shape[dim]})" for t, dim in places if t.shape[dim] > 1]
    if untried:
        warnings.warn(
            f"no strategy on {size} ranks cuts {join_words(untried)}, so {rule.kernel}'s rule "
            f"is untested there; use lengths that share a divisor with size={size}",
            stacklevel=3,
        )
