"""Kernels that users define."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

from numpy.typing import DTypeLike

from collectives._calls.arrays import Array
from collectives._calls.dtypes import as_dtype
from collectives.kernels.computation import Computation, DType
from collectives.kernels.kernel import Kernel
from collectives.kernels.rules.notation import Notation

_Function = TypeVar("_Function", bound=Callable[..., Any])


class DefinedKernel(Kernel):
    """A kernel made by `define`."""

    def __init__(
        self,
        notation: Notation,
        forward: Callable[..., Any],
        dtype: DType | tuple[DType, ...] | None,
    ) -> None:
        super().__init__(self._bind, _input_names(forward, len(notation.inputs)))
        self.__name__ = self.__qualname__ = "kernel"
        functools.update_wrapper(self, forward, updated=())
        self._notation = notation
        self._forward = forward
        self._backward: Callable[..., Any] | None = None
        self._dtype = dtype

    def backward(self, fn: _Function) -> _Function:
        """Decorate the local function that gives this kernel's gradients.

        `fn(grad, *inputs, **attrs)` gets shards, and returns a gradient shaped like each input's
        shard, or None for one that has no effect. Sums across ranks follow from the rule.
        With several outputs, `fn` starts with a `grad` for each.
        """
        self._backward = fn
        return fn

    def _bind(self, *args: Any, **attrs: Any) -> Computation:
        count, dtype = len(self._input_names), self._dtype
        shapes, extras = dict(zip(self._input_names, args, strict=False)), args[count:]

        def forward(*shards: Array) -> Any:
            return self._forward(*shards, *extras, **attrs)

        def backward(*shards: Array) -> Sequence[Any]:
            assert self._backward is not None
            return self._one_for_each_input(self._backward(*shards, *extras, **attrs))

        return Computation(
            self._notation.bind(self.__name__, shapes),
            forward,
            backward if self._backward else None,
            dtype=None if dtype is None else lambda *_: dtype,
        )

    def _one_for_each_input(self, returned: Any) -> Sequence[Any]:
        gradients = returned if isinstance(returned, tuple | list) else [returned]
        if len(gradients) != len(self._input_names):
            raise ValueError(
                f"{self._signature_text()}, so its backward function must return as many "
                f"gradients, but it returned {len(gradients)}; use None for an input that has none"
            )
        return gradients


def define(
    rule: str,
    whole: str | Iterable[str] = "",
    *,
    dtype: DTypeLike | Sequence[DTypeLike] | None = None,
) -> Callable[[Callable[..., Any]], DefinedKernel]:
    """Decorate a numpy function of shards, to make a kernel of it.

    `rule` names a factor for each dim, as in `"m k, k n -> m n"`. A factor is cut alike wherever
    it appears, and one that the output lacks is summed across ranks. `...` stands for dims that
    broadcast, and a number for an uncut dim of that length. `whole` lists factors that must not
    be cut. Further arguments of a call go to the function as they are. With several outputs, as
    in `"m n -> m n, m"`, the function returns a tuple, and so does the kernel.

    A rank with no values to compute with takes the result's dtype to be that of the floating
    inputs, or else of all, promoted. If the function returns another, give it as `dtype`, or a
    tuple with one for each output.

        @define("rows width -> rows", whole="width")
        def length(x):
            return np.linalg.norm(x, axis=1)
    """
    if not isinstance(rule, str):
        raise TypeError(f"define needs a rule, as in @define('m n -> m n'), not {rule!r}")
    names = whole.replace(",", " ").split() if isinstance(whole, str) else whole
    notation = Notation.parse(rule, {name: f"the factor {name} must stay whole" for name in names})
    declared: DType | tuple[DType, ...] | None = None
    if isinstance(dtype, tuple | list):
        if len(dtype) != (count := len(notation.outputs)):
            raise ValueError(
                f"rule {rule!r} has {count} outputs, but dtype has {len(dtype)} entries"
            )
        declared = tuple(map(as_dtype, dtype))
    elif dtype is not None:
        declared = as_dtype(cast(DTypeLike, dtype))
    return lambda forward: DefinedKernel(notation, forward, declared)


def _input_names(forward: Callable[..., Any], count: int) -> list[str]:
    """The function's own names for its inputs, where it has some."""
    numbered = [f"input {index}" for index in range(count)]
    if not inspect.isfunction(forward):
        return numbered
    spec = inspect.getfullargspec(inspect.unwrap(forward))
    if len(spec.args) < count and not spec.varargs:
        raise TypeError(
            f"the rule has {count} inputs, but {forward.__name__} takes only {len(spec.args)}"
        )
    return [*spec.args[:count], *numbered[len(spec.args) :]]
