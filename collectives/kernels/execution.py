"""One call of a kernel: choose layouts, move the inputs, compute, and resolve the sums."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from collectives._calls.arrays import Array
from collectives.communicator import Communicator
from collectives.kernels.computation import Computation, RankBoxes, is_floating, likely_dtype
from collectives.kernels.operands import Operand, bring, held
from collectives.kernels.rules.choice import choose, follow
from collectives.kernels.rules.solver import KernelLayouts, cuts_of, layout_of, solve
from collectives.kernels.rules.strategy import as_strategy
from collectives.kernels.shards import Spec, compute, compute_all, laid_out
from collectives.sharding.annotations.op import annotated_layouts
from collectives.sharding.array import ShardedArray
from collectives.sharding.events import announce
from collectives.sharding.layouts.layout import Layout
from collectives.sharding.parameter import Parameter


@dataclass(frozen=True, eq=False)
class Application:
    """The local part of a kernel's call, as tapes and reports see it."""

    computation: Computation
    layouts: KernelLayouts
    # The inputs as the user gave them, and in the kernel's layouts.
    operands: tuple[Operand, ...]
    inputs: tuple[ShardedArray, ...]
    # Its sums are still pending.
    result: ShardedArray

    def gradients(self, grad: ShardedArray) -> list[ShardedArray | None]:
        """Each floating input's gradient, its sum pending, from the result's. Makes no call."""
        rule, backward = self.computation.rule, self.computation.backward
        if backward is None:
            raise NotImplementedError(
                f"{rule.kernel} has no backward function; give it one with @{rule.kernel}.backward"
            )
        specs = {
            index: Spec(x.shape, layout, x.dtype, f"{rule.kernel}'s gradient for {term.name}")
            for index, (term, x, layout) in enumerate(
                zip(rule.inputs, self.inputs, self.layouts.gradients, strict=True)
            )
            if is_floating(x.dtype)
        }

        def floating_gradients(grad: Array, *shards: Array) -> list[Any]:
            given = _located(self.computation, self.layouts, rank, backward)(grad, *shards)
            return [np.zeros_like(shards[i]) if given[i] is None else given[i] for i in specs]

        rank = grad.comm.rank
        computed = compute_all(list(specs.values()), floating_gradients, grad, *self.inputs)
        by_index = dict(zip(specs, computed, strict=True))
        return [by_index.get(index) for index in range(len(self.inputs))]

    def rows_read(self) -> ShardedArray | None:
        """How often each row of input 0 was read, its sum pending, if its gradient is sparse."""
        if self.computation.rows_read is None:
            return None
        shape = self.inputs[0].shape
        spec = Spec(shape[:1], row_layout(self.layouts.gradients[0], shape), np.dtype(np.int32))
        count = _located(
            self.computation, self.layouts, self.result.comm.rank, self.computation.rows_read
        )
        return compute(spec, count, *self.inputs)


def execute(
    comm: Communicator, computation: Computation, operands: Sequence[Operand], strategy: Any
) -> ShardedArray:
    """Run a kernel. Whatever can be refused is refused before the first call or placement."""
    rule, first = computation.rule, operands[0]
    dtype = (computation.dtype or likely_dtype)(*(x.dtype for x in operands))
    if strategy is not None:
        layouts = solve(rule, as_strategy(rule, strategy), comm.size)
    elif annotated := annotated_layouts(operands):
        layouts = follow(rule, annotated, tuple(map(held, operands)), comm.size)
    else:
        layouts = choose(rule, tuple(map(held, operands)), dtype.itemsize, comm.size)
    if (
        computation.refuses_full_parameter
        and isinstance(first, Parameter)
        and first._from_full_array
    ):
        raise rule.refusal(strategy, f"{first.name!r} {computation.refuses_full_parameter}")

    inputs = [bring(comm, x, layout) for x, layout in zip(operands, layouts.inputs, strict=True)]
    spec = Spec(rule.output.shape, layouts._computed, dtype, f"the result of {rule.kernel}")
    spec = replace(spec, dtype_is_a_guess=computation.dtype is None)
    computed = compute(
        spec, _located(computation, layouts, comm.rank, computation.forward), *inputs
    )
    if computed.dtype != dtype and layouts.mesh.size < comm.size:
        raise TypeError(
            f"{rule.kernel} returned {computed.dtype}, but ranks outside its mesh must assume "
            f"{dtype}; pass dtype={computed.dtype.name!r} to kernels.define"
        )
    announce(Application(computation, layouts, tuple(operands), tuple(inputs), computed))

    result = laid_out(computed, layouts.output)
    if computation.updates_parameter and isinstance(first, Parameter):
        first._assign(result)
    return result


def row_layout(layout: Layout, shape: tuple[int, ...]) -> Layout:
    """The layout of a vector that has an element for each row of an array."""
    return layout_of(layout.mesh, shape[:1], cuts_of(layout, shape)[:1], layout.partial_axes)


def _located(
    computation: Computation, layouts: KernelLayouts, rank: int, fn: Callable[..., Any]
) -> Callable[..., Any]:
    """`fn`, told which boxes `rank` works on if it wants to know."""
    rule = computation.rule
    if not computation.wants_boxes:
        return fn
    output = layouts._computed.box(rule.output.shape, rank)
    if output is None:
        return fn
    pairs = zip(rule.inputs, layouts.inputs, strict=True)
    inputs = tuple(layout.box(term.shape, rank) or () for term, layout in pairs)
    return partial(fn, boxes=RankBoxes(inputs, output))
