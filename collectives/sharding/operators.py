"""Python's operators on sharded arrays and parameters. Each calls the kernel of that name."""

import importlib
from numbers import Number
from typing import Any, NoReturn

import numpy as np

__tracebackhide__ = True

_KERNEL_OF_UFUNC = {
    np.add: "add",
    np.subtract: "sub",
    np.multiply: "mul",
    np.divide: "div",
    np.power: "pow",
    np.matmul: "matmul",
}


def _call(kernel: str, *args: object) -> Any:
    # Imported late, because the kernels import this package.
    return getattr(importlib.import_module("collectives.kernels"), kernel)(*args)


class Operators:
    """Arithmetic, `@`, `.T` and basic indexing, each with no strategy.

    There are no comparisons: arrays are the keys of dicts of gradients, so `==` is identity.
    Against a number that would always be False, so it raises, as `<` does.
    """

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Number):
            raise TypeError(
                f"{self!r} cannot be compared with a number; compare x.to_global() on every rank"
            )
        return True if other is self else NotImplemented

    __hash__ = object.__hash__

    def __add__(self, other: object) -> Any:
        return _call("add", self, other)

    def __radd__(self, other: object) -> Any:
        return _call("add", other, self)

    def __sub__(self, other: object) -> Any:
        return _call("sub", self, other)

    def __rsub__(self, other: object) -> Any:
        return _call("sub", other, self)

    def __mul__(self, other: object) -> Any:
        return _call("mul", self, other)

    def __rmul__(self, other: object) -> Any:
        return _call("mul", other, self)

    def __truediv__(self, other: object) -> Any:
        return _call("div", self, other)

    def __rtruediv__(self, other: object) -> Any:
        return _call("div", other, self)

    def __pow__(self, other: object) -> Any:
        return _call("pow", self, other)

    def __rpow__(self, other: object) -> Any:
        return _call("pow", other, self)

    def __matmul__(self, other: object) -> Any:
        return _call("matmul", self, other)

    def __rmatmul__(self, other: object) -> Any:
        return _call("matmul", other, self)

    def __neg__(self) -> Any:
        return _call("neg", self)

    def __getitem__(self, index: object) -> Any:
        return _call("slice", self, index)

    @property
    def T(self) -> Any:
        """The array with its dims reversed."""
        return _call("transpose", self)

    def __iter__(self) -> NoReturn:
        # Python would otherwise iterate through __getitem__, with a kernel for each row.
        raise TypeError(f"{self!r} is not iterable; write [x] for a list of one, or index it")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: Any) -> Any:
        """Handle `plain + sharded`, which numpy turns into a ufunc."""
        if ufunc not in _KERNEL_OF_UFUNC or method != "__call__" or kwargs:
            raise TypeError(
                f"{self!r} is not a numpy array, so np.{ufunc.__name__} cannot take it in this "
                "form; use collectives.kernels, .local for this rank's shard, or .to_global()"
            )
        return _call(_KERNEL_OF_UFUNC[ufunc], *inputs)
