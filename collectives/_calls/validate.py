"""Turns the arguments of each kind of call into a checked `Call`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from collectives._calls.arguments import as_axis, as_op, as_rank, as_sizes, as_tag
from collectives._diagnostics.callsite import Site
from collectives._diagnostics.format import format_numbers
from collectives.call import Call, Launch

__tracebackhide__ = True

Shape = tuple[int, ...]
Sizes = tuple[int, ...] | None


class CallInput(NamedTuple):
    """What every planner starts from."""

    kind: str
    rank: int
    world_ranks: tuple[int, ...]
    shape: Shape
    dtype: np.dtype[Any]
    site: Site
    purpose: str | Launch | None

    @property
    def size(self) -> int:
        return len(self.world_ranks)

    def call(self, result_shape: Shape | None, **fields: Any) -> Call:
        return Call(
            kind=self.kind,
            world_ranks=self.world_ranks,
            shape=self.shape,
            dtype=self.dtype,
            site=self.site,
            **as_fields(self.purpose),
            result_shape=result_shape,
            **fields,
        )


def as_fields(purpose: str | Launch | None) -> dict[str, Any]:
    return {"_launch" if isinstance(purpose, Launch) else "_purpose": purpose}


def _all_reduce(given: CallInput, op: object) -> Call:
    return given.call(given.shape, op=as_op(op, given.dtype))


def _reduce(given: CallInput, op: object, root: object) -> Call:
    return given.call(
        given.shape, op=as_op(op, given.dtype), root=as_rank(root, "root", given.size)
    )


def _broadcast(given: CallInput, root: object) -> Call:
    return given.call(given.shape, root=as_rank(root, "root", given.size))


def _reduce_scatter(given: CallInput, op: object, axis: object, sizes: object) -> Call:
    return _scattered(given, axis, sizes, op=as_op(op, given.dtype))


def _scatter(given: CallInput, root: object, axis: object, sizes: object) -> Call:
    return _scattered(given, axis, sizes, root=as_rank(root, "root", given.size))


def _scattered(given: CallInput, axis: object, sizes: object, **fields: Any) -> Call:
    dim = as_axis(axis, "axis", given.shape)
    lengths, own = _cut(given, dim, sizes, "sizes")
    return given.call(_resized(given.shape, dim, own), axis=dim, sizes=lengths, **fields)


def _gather(given: CallInput, root: object, axis: object, sizes: object) -> Call:
    return _gathered(given, axis, sizes, root=as_rank(root, "root", given.size))


def _gathered(given: CallInput, axis: object, sizes: object, **fields: Any) -> Call:
    shape = given.shape or (1,)
    dim = as_axis(axis, "axis", shape)
    lengths, total = _join(given, dim, shape[dim], sizes, "sizes")
    return given.call(_resized(shape, dim, total), axis=dim, sizes=lengths, **fields)


def _all_to_all(
    given: CallInput,
    split_axis: object,
    concat_axis: object,
    send_sizes: object,
    recv_sizes: object,
) -> Call:
    split = as_axis(split_axis, "split_axis", given.shape)
    concat = as_axis(concat_axis, "concat_axis", given.shape)
    sent, own = _cut(given, split, send_sizes, "send_sizes")
    if send_sizes is not None and recv_sizes is None:
        # The result's shape is unknown until the ranks have told each other their sizes.
        return given.call(None, axis=split, concat_axis=concat, send_sizes=sent)
    own_block = _resized(given.shape, split, own)
    received, total = _join(given, concat, own_block[concat], recv_sizes, "recv_sizes")
    return given.call(
        _resized(own_block, concat, total),
        axis=split,
        concat_axis=concat,
        send_sizes=sent,
        recv_sizes=received,
    )


def _send(given: CallInput, dst: object, tag: object) -> Call:
    return given.call(None, dst=as_rank(dst, "dst", given.size), tag=as_tag(tag))


def _recv(given: CallInput, src: object, tag: object) -> Call:
    return given.call(given.shape, src=as_rank(src, "src", given.size), tag=as_tag(tag))


def _cut(given: CallInput, dim: int, sizes: object, name: str) -> tuple[Sizes, int]:
    """Each rank's part of x along `dim` (None if they are equal), and this rank's."""
    length = given.shape[dim]
    if sizes is None:
        if length % given.size:
            raise ValueError(
                f"x has length {length} along axis {dim}, which {given.size} ranks cannot "
                f"share equally; pass {name}= with each rank's length"
            )
        return None, length // given.size
    lengths = as_sizes(sizes, name, given.size)
    if sum(lengths) != length:
        raise ValueError(
            f"{name}={format_numbers(lengths)} adds up to {sum(lengths)}, but x has length "
            f"{length} along axis {dim}; make them add up to {length}"
        )
    return _if_uneven(lengths), lengths[given.rank]


def _join(given: CallInput, dim: int, own: int, sizes: object, name: str) -> tuple[Sizes, int]:
    """Each rank's part of the result along `dim` (None if they are equal), and their sum."""
    if sizes is None:
        return None, own * given.size
    lengths = as_sizes(sizes, name, given.size)
    if lengths[given.rank] != own:
        raise ValueError(
            f"{name}={format_numbers(lengths)} gives this rank length {lengths[given.rank]}, "
            f"but its own part has length {own} along axis {dim}; "
            f"set {name}[{given.rank}] to {own}"
        )
    return _if_uneven(lengths), sum(lengths)


def _if_uneven(lengths: tuple[int, ...]) -> Sizes:
    return None if lengths.count(lengths[0]) == len(lengths) else lengths


def _resized(shape: Shape, dim: int, length: int) -> Shape:
    return (*shape[:dim], length, *shape[dim + 1 :])


PLANNERS: dict[str, Callable[..., Call]] = {
    "all_reduce": _all_reduce,
    "reduce": _reduce,
    "reduce_scatter": _reduce_scatter,
    "broadcast": _broadcast,
    "all_gather": _gathered,
    "gather": _gather,
    "scatter": _scatter,
    "all_to_all": _all_to_all,
    "send": _send,
    "recv": _recv,
}
