"""Gradients that the user supplies, or stops."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from collectives.sharding.array import ShardedArray
from collectives.sharding.events import announce
from collectives.sharding.layouts.layout import Layout
from collectives.sharding.layouts.mesh import Mesh
from collectives.sharding.parameter import Parameter
from collectives.training.gradients import PendingGradient
from collectives.training.per_rank.calls import TracedCommunicator
from collectives.training.per_rank.traced import Traced
from collectives.training.steps import Source, TapeStep, laid_like
from collectives.training.tape import run_untaped

__tracebackhide__ = True


def stop_gradient(x: Any) -> Any:
    """Return the values of `x` as a constant, which may be read or used freely under a tape.

    A ShardedArray or a Parameter gives a ShardedArray, and makes no call. Inside `shard_map`, an
    array gives a plain numpy array. Anything else is returned as it is.

        print(stop_gradient(hidden).local.max())
    """
    if isinstance(x, Traced):
        return x._value.copy()
    if isinstance(x, Parameter):
        return x._value_under(
            x._current_layout or Layout(Mesh(x.comm.size), [None] * x.ndim)
        )._copy()
    return x._copy() if isinstance(x, ShardedArray) else x


def custom_gradient(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function that returns its result, and a function that gives its gradients.

    `fn(*args)` returns `(result, backward)`, where the result is an array or a tuple of them. The
    tape does not look inside, so both functions may read `.local` and make calls.
    `backward(*grads)` gets a gradient for each result. It returns one for each positional argument
    that is an array, in order, or None for one that has no effect.

    The arrays are ShardedArrays and Parameters, and a gradient may have any layout, with a pending
    sum too. Inside `shard_map` they are this rank's numpy arrays, and the communicator, if it is
    passed, is a plain one.

        @custom_gradient
        def rounded(x):
            y = ShardedArray.from_local(x.comm, x.local.round(), x.shape, x.layout)
            return y, lambda grad: grad
    """
    name = getattr(fn, "__name__", "the function")

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(x, ShardedArray | Parameter) for x in args):
            return _on_sharded_arrays(name, fn, args, kwargs)
        return _on_one_rank(name, fn, args, kwargs)

    return call


def _on_sharded_arrays(
    name: str, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    arrays = [x for x in args if _is_array(x)]
    sharded = [x for x in arrays if isinstance(x, ShardedArray | Parameter)]
    returned, captured = run_untaped(lambda: fn(*args, **kwargs), sharded)
    outputs, is_tuple, backward = _unpacked(name, returned)
    if strays := [type(y).__name__ for y in outputs if not isinstance(y, ShardedArray)]:
        raise TypeError(f"{name} takes sharded arrays, so it must return them, not {strays[0]}")
    # Copies, since an output may be an input itself, which has another gradient.
    results = tuple(y._copy() for y in outputs)
    captured += tuple(y for y in outputs if y not in sharded)

    def pull_back(grads: Sequence[PendingGradient | None]) -> list[PendingGradient | None]:
        given = backward(*(grad._copy() for grad in laid_like(results, grads)))
        terms: list[PendingGradient | None] = []
        for x, grad in zip(arrays, _one_for_each(name, given, arrays), strict=True):
            if isinstance(x, ShardedArray | Parameter):
                if not (grad is None or (isinstance(grad, ShardedArray) and grad.dtype == x.dtype)):
                    raise TypeError(
                        f"{name}'s gradient for {x} must be a ShardedArray of {x.dtype} or None, "
                        f"not {grad if isinstance(grad, ShardedArray) else type(grad).__name__}"
                    )
                terms.append(None if grad is None else PendingGradient((grad._copy(),)))
        return terms

    announce(TapeStep(name, tuple(map(_as_input, sharded)), results, pull_back, True, captured))
    return results if is_tuple else results[0]


def _as_input(x: Source) -> Source:
    """A parameter's present value, so that the tape links it to that of earlier kernels."""
    if isinstance(x, Parameter):
        x._place(x._current_layout or Layout(Mesh(x.comm.size), [None] * x.ndim))
        return x._read()
    return x


def _on_one_rank(
    name: str, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    traced = [x for x in args if isinstance(x, Traced | TracedCommunicator)]
    plain = [x._comm if isinstance(x, TracedCommunicator) else stop_gradient(x) for x in args]
    outputs, is_tuple, backward = _unpacked(name, fn(*plain, **kwargs))
    if any(isinstance(y, Traced | ShardedArray | Parameter) for y in outputs):
        raise TypeError(
            f"{name} uses an array or a communicator that is not a positional argument, so a "
            "gradient would be lost; pass it as one"
        )
    if traced:
        arrays = [x for x in args if _is_array(x)]
        outputs = traced[0]._recording.record(
            arrays,
            outputs,
            lambda *grads: _one_for_each(name, backward(*grads), arrays),
            makes_calls=True,
        )
    return tuple(outputs) if is_tuple else outputs[0]


def _is_array(x: object) -> bool:
    return isinstance(x, ShardedArray | Parameter | Traced | np.ndarray)


def _unpacked(name: str, returned: Any) -> tuple[list[Any], bool, Callable[..., Any]]:
    if not (isinstance(returned, tuple) and len(returned) == 2 and callable(returned[1])):
        raise TypeError(f"{name} has a custom gradient, so it must return (result, backward)")
    result, backward = returned
    is_tuple = isinstance(result, tuple | list)
    return list(result) if is_tuple else [result], is_tuple, backward


def _one_for_each(name: str, returned: Any, arrays: Sequence[Any]) -> Sequence[Any]:
    gradients = returned if isinstance(returned, tuple | list) else [returned]
    if len(gradients) != len(arrays):
        raise ValueError(
            f"{name} took {len(arrays)} arrays, so its backward function must return as many "
            f"gradients, but it returned {len(gradients)}; use None for an array that has none"
        )
    for x, grad in zip(arrays, gradients, strict=True):
        if grad is not None and (shape := getattr(grad, "shape", ())) != x.shape:
            raise ValueError(
                f"{name}'s backward function gave a gradient of shape {shape} "
                f"for an array of shape {x.shape}"
            )
    return gradients
