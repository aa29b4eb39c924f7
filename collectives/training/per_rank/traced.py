"""The arrays that per-rank code computes with. numpy dispatches each operation on them here.

An operation with no derivative here is refused, and so is every conversion to a plain array. That
way, no gradient is lost without an error.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from collectives._calls.arrays import Array
from collectives._calls.dtypes import as_dtype
from collectives._diagnostics.format import format_array
from collectives.kernels.computation import is_floating
from collectives.kernels.shards import read_only
from collectives.training.per_rank.derivatives import (
    CONSTANT,
    JOINING,
    REARRANGING,
    REDUCTIONS,
    UFUNCS,
    einsum_gradient,
    rearranged_gradients,
)
from collectives.training.per_rank.recording import RecordedOp, Variable

__tracebackhide__ = True

_REMEDIES = (
    "Give that step a gradient with custom_gradient, or if none should flow, "
    "use stop_gradient(x), which is a plain array."
)


class Recording:
    """The nodes of one run of a function in `shard_map`."""

    def __init__(self) -> None:
        self.nodes: list[RecordedOp] = []
        self.is_open = True

    def wrap(self, value: Any) -> Any:
        """A floating array as a new `Traced`, and any other as it is."""
        array = np.asarray(value)
        if array.dtype.kind == "c":
            raise TypeError(f"shard_map cannot differentiate complex numbers. {_REMEDIES}")
        return Traced(Variable(read_only(array)), self) if is_floating(array.dtype) else value

    def record(
        self,
        inputs: Sequence[Any],
        results: Sequence[Any],
        backward: Callable[..., Sequence[Any]],
        *,
        makes_calls: bool = False,
    ) -> list[Any]:
        """Add a node, and return its results as `wrap` does."""
        if not self.is_open or any(
            isinstance(x, Traced) and x._recording is not self for x in inputs
        ):
            raise ValueError(
                "an array or a communicator of shard_map was used outside the call that made it; "
                "return arrays from the function, and pass them in again"
            )
        wrapped = [self.wrap(result) for result in results]
        self.nodes.append(
            RecordedOp(
                [x._variable if isinstance(x, Traced) else None for x in inputs],
                [y._variable if isinstance(y, Traced) else np.asarray(y) for y in wrapped],
                backward,
                makes_calls,
            )
        )
        return wrapped


def _method(function: Any) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: function(self, *args, **kwargs)


class Traced(NDArrayOperatorsMixin):
    """A floating array inside `shard_map`. It is used as a numpy array is, but never changes."""

    def __init__(self, variable: Variable, recording: Recording) -> None:
        self._variable, self._recording, self._value = variable, recording, variable.value
        self.shape, self.dtype = variable.value.shape, variable.value.dtype
        self.ndim, self.size = variable.value.ndim, variable.value.size

    sum, mean, max, min = map(_method, (np.sum, np.mean, np.max, np.min))
    argmax, argmin, argsort = map(_method, (np.argmax, np.argmin, np.argsort))
    swapaxes, squeeze, ravel = map(_method, (np.swapaxes, np.squeeze, np.ravel))
    take, repeat, copy, clip = map(_method, (np.take, np.repeat, np.copy, np.clip))

    # `x += y` makes a new array, which Python binds to the name.
    __iadd__, __isub__ = _method(np.add), _method(np.subtract)
    __imul__, __itruediv__ = _method(np.multiply), _method(np.divide)

    @property
    def T(self) -> Any:
        return self.transpose()

    def reshape(self, *shape: Any) -> Any:
        return self._rearranged(lambda x: x.reshape(*shape), [self])

    def transpose(self, *axes: Any) -> Any:
        return self._rearranged(lambda x: x.transpose(*axes), [self])

    def astype(self, dtype: DTypeLike) -> Any:
        return self._recording.record(
            [self],
            [self._value.astype(as_dtype(dtype))],
            lambda g: [g if is_floating(g.dtype) else None],
        )[0]

    def __getitem__(self, index: Any) -> Any:
        frozen = _frozen(index)
        return self._rearranged(lambda x: x[frozen], [self])

    def __len__(self) -> int:
        return len(self._value)

    def __iter__(self) -> Iterator[Any]:
        rows: list[Any] = self._rearranged(list, [self])
        return iter(rows)

    def __bool__(self) -> bool:
        return bool(self._value)

    def __repr__(self) -> str:
        return f"Traced({self._value!r})"

    def __format__(self, spec: str) -> str:
        return format(self._value, spec)

    def __setitem__(self, index: object, value: object) -> NoReturn:
        raise TypeError(
            "an array in shard_map cannot be changed in place; build a new one with np.where, "
            "np.concatenate or an index such as x[np.argsort(order)]"
        )

    def _refuse_conversion(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            f"this {format_array(self.shape, self.dtype)} of shard_map cannot become a plain array "
            f"or number, or be written into one: its gradient would be lost. {_REMEDIES}"
        )

    __array__ = __float__ = __complex__ = __reduce__ = item = tolist = _refuse_conversion

    def __getattr__(self, name: str) -> NoReturn:
        hint = f", since it has no derivative. {_REMEDIES}" if hasattr(np.ndarray, name) else ""
        raise AttributeError(f"an array in shard_map has no attribute {name!r}{hint}")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if "out" in kwargs:
            self._refuse_conversion()
        if method != "__call__" or kwargs or not (ufunc in UFUNCS or ufunc in CONSTANT):
            _refuse(ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}")
        values = [plain_value(x) for x in inputs]
        result = ufunc(*values)
        if ufunc in CONSTANT:
            return result

        def backward(grad: Array) -> list[Any]:
            arrays = [np.asarray(each) for each in (result, *values)]
            pairs = zip(inputs, UFUNCS[ufunc], strict=True)
            return [slope(grad, *arrays) if isinstance(x, Traced) else None for x, slope in pairs]

        return self._recording.record(inputs, [result], backward)[0]

    def __array_function__(
        self, function: Callable[..., Any], types: object, args: tuple[Any, ...], kwargs: Any
    ) -> Any:
        if function in CONSTANT:
            return function(*map(plain_value, args), **kwargs)
        if not args or {"out", "dtype", "where"} & kwargs.keys():
            _refuse(function.__name__)
        if function in REARRANGING or function in JOINING:
            rest, named = _frozen(args[1:]), {key: _frozen(x) for key, x in kwargs.items()}
            if function in (np.ravel, np.reshape):
                _check_order(function.__name__, [*rest, *named.values()])
            if function in JOINING:
                return self._rearranged(lambda *xs: function(xs, *rest, **named), list(args[0]))
            return self._rearranged(lambda x: function(x, *rest, **named), args[:1])
        if function is np.where and len(args) == 3:
            condition = plain_value(args[0])
            return self._rearranged(lambda a, b: np.where(condition, a, b), args[1:])
        if function in REDUCTIONS and len(args) <= 2:
            return self._reduced(function, *args[1:], **kwargs)
        if function is np.einsum and _is_simple_einsum(args[0]):
            return self._einsum(args[0].replace(" ", ""), args[1:])
        if function is np.dot and not kwargs and all(np.ndim(x) in (1, 2) for x in args):
            return np.matmul(*args)
        if function is np.clip and len(args) == 3 and not kwargs:
            x, low, high = args
            x = x if low is None else np.maximum(x, low)
            return x if high is None else np.minimum(x, high)
        return _refuse(function.__name__)

    def _rearranged(self, rearrange: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        """Apply a function that only copies elements. It may return a list of arrays."""
        values = [plain_value(x) for x in inputs]
        result = rearrange(*values)
        is_list = isinstance(result, list)

        def backward(*grads: Array) -> list[Array]:
            several = rearrange if is_list else lambda *xs: [rearrange(*xs)]
            return rearranged_gradients(several, [np.asarray(x) for x in values], grads)

        wrapped = self._recording.record(inputs, result if is_list else [result], backward)
        return wrapped if is_list else wrapped[0]

    def _reduced(
        self, function: Callable[..., Any], axis: Any = None, keepdims: bool = False, **initial: Any
    ) -> Any:
        kept = function(self._value, axis=axis, keepdims=True, **initial)

        def backward(grad: Array) -> list[Any]:
            return [REDUCTIONS[function](grad.reshape(kept.shape), kept, self._value, axis)]

        return self._recording.record([self], [kept if keepdims else kept.squeeze(axis)], backward)[
            0
        ]

    def _einsum(self, text: str, inputs: Sequence[Any]) -> Any:
        values = [np.asarray(plain_value(x)) for x in inputs]

        def backward(grad: Array) -> list[Any]:
            return [einsum_gradient(text, index, grad, values) for index in range(len(values))]

        return self._recording.record(inputs, [np.einsum(text, *values)], backward)[0]


def plain_value(x: Any) -> Any:
    """The values of an operand, as they are now: the user may change a plain array later."""
    return x._value if isinstance(x, Traced) else _frozen(x)


def _frozen(x: Any) -> Any:
    if isinstance(x, Traced):
        x._refuse_conversion()
    if type(x) in (tuple, list):
        return type(x)(map(_frozen, x))
    return x.copy() if isinstance(x, np.ndarray) else x


def _check_order(name: str, arguments: Sequence[Any]) -> None:
    """The backward pass repeats the call on an array that lies in memory in another order."""
    for order in arguments:
        if isinstance(order, str) and order.upper() in ("A", "K"):
            raise TypeError(
                f"shard_map has no derivative for np.{name} with order={order!r}, which depends "
                "on how the array lies in memory; pass order='C' or 'F'"
            )


def _is_simple_einsum(text: object) -> bool:
    if not isinstance(text, str) or not re.fullmatch(r"[A-Za-z, ]*->[A-Za-z ]*", text):
        return False
    return all(
        len(set(term)) == len(term) for term in re.findall("[A-Za-z]+", text.replace(" ", ""))
    )


def _refuse(name: str) -> NoReturn:
    raise TypeError(f"shard_map has no derivative for np.{name} in this form. {_REMEDIES}")
