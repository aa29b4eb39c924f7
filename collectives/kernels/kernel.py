"""The object that users call."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from collectives._calls.arguments import as_integer
from collectives.kernels.computation import Computation
from collectives.kernels.execution import execute
from collectives.kernels.operands import as_operands, shared_communicator
from collectives.kernels.rules.choice import Held, choose
from collectives.kernels.rules.rule import Shape, Strategy
from collectives.kernels.rules.solver import KernelLayouts, solve
from collectives.kernels.rules.strategy import as_strategy, valid_cuts
from collectives.sharding.array import ShardedArray
from collectives.sharding.errors import as_shape, as_tuple


class Kernel:
    """An operation on sharded arrays. Call it with its inputs, its attributes and `strategy=`.

    A strategy gives the number of pieces for each dim of each input, such as `((2, 1), (1, 4))`.
    With none, layouts that already agree are kept, or else the strategy that moves least is taken.
    Every rank of the inputs' communicator makes the call.
    """

    __name__: str
    __qualname__: str

    def __init__(self, build: Callable[..., Computation], input_names: Sequence[str]) -> None:
        # `build` takes a shape in the place of each input, and then the attributes.
        functools.update_wrapper(self, build, updated=())
        self._build = build
        self._input_names = tuple(input_names)

    def __call__(
        self, *args: Any, strategy: Iterable[Iterable[int]] | None = None, **attrs: Any
    ) -> ShardedArray:
        count = len(self._input_names)
        named = self._input_names[len(args) :]
        if missing := [name for name in named if name not in attrs]:
            raise TypeError(f"{self._signature_text()}, but {missing[0]} is missing")
        given = [*args[:count], *(attrs.pop(name) for name in named)]
        if any(hasattr(extra, "layout") for extra in args[count:]):
            raise TypeError(f"{self._signature_text()}, but was given {len(args)}")
        comm = shared_communicator(self.__name__, given)
        operands = as_operands(self.__name__, dict(zip(self._input_names, given, strict=True)))
        computation = self._build(*(x.shape for x in operands), *args[count:], **attrs)
        return execute(comm, computation, operands, strategy)

    def infer(
        self,
        shapes: Iterable[Iterable[int]],
        strategy: Iterable[Iterable[int]] | None,
        size: int,
        **attrs: Any,
    ) -> KernelLayouts:
        """Return the layouts that `strategy` gives on `size` ranks, or raise StrategyError.

        Nothing runs. With no strategy, these are the layouts chosen for inputs that have none yet.
        """
        rule = self._computation(shapes, attrs).rule
        if strategy is None:
            return choose(rule, (Held(),) * len(rule.inputs), 1, _checked_size(size))
        return solve(rule, as_strategy(rule, strategy), _checked_size(size))

    def strategies(
        self, shapes: Iterable[Iterable[int]], size: int, **attrs: Any
    ) -> list[Strategy]:
        """Return every valid strategy for inputs of `shapes` on `size` ranks."""
        rule = self._computation(shapes, attrs).rule
        return [rule.strategy_of(cuts) for cuts in valid_cuts(rule, _checked_size(size))]

    def __repr__(self) -> str:
        return f"<kernel {self.__name__}>"

    def __reduce__(self) -> str:
        # Copied and pickled by name, as a function is.
        return self.__qualname__

    def _computation(self, shapes: Iterable[Iterable[int]], attrs: dict[str, Any]) -> Computation:
        given: list[Shape] = [as_shape(shape) for shape in as_tuple(shapes, "shapes")]
        if len(given) != len(self._input_names):
            raise ValueError(f"{self._signature_text()}, but shapes has {len(given)}: {shapes}")
        return self._build(*given, **attrs)

    def _signature_text(self) -> str:
        names = self._input_names
        return (
            f"{self.__name__} takes {len(names)} input{'s' * (len(names) > 1)} ({', '.join(names)})"
        )


def kernel(*, inputs: int) -> Callable[[Callable[..., Computation]], Kernel]:
    """Make a kernel of a function whose first parameters are the shapes of its `inputs`."""

    def decorate(build: Callable[..., Computation]) -> Kernel:
        parameters = [
            p.replace(annotation=p.empty) for p in inspect.signature(build).parameters.values()
        ]
        made = Kernel(build, [parameter.name for parameter in parameters[:inputs]])
        # What help() shows: users pass arrays, not shapes.
        strategy = inspect.Parameter("strategy", inspect.Parameter.KEYWORD_ONLY, default=None)
        vars(made)["__signature__"] = inspect.Signature([*parameters, strategy])
        return made

    return decorate


def _checked_size(size: int) -> int:
    if (count := as_integer(size, "size")) < 1:
        raise ValueError(f"size is the number of ranks, so it must be at least 1, not {size}")
    return count
