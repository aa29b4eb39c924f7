"""Turns the arguments of each kind of call into a checked `Call`.

A planner's result depends on the rank only where sizes are given, so ranks and repeated calls
can share it.
"""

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


class Request(NamedTuple):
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


def _all_reduce(request: Request, op: object) -> Call:
    return request.call(request.shape, op=as_op(op, request.dtype))


def _reduce(request: Request, op: object, root: object) -> Call:
    return request.call(
        request.shape, op=as_op(op, request.dtype), root=as_rank(root, "root", request.size)
    )


def _broadcast(request: Request, root: object) -> Call:
    return request.call(request.shape, root=as_rank(root, "root", request.size))


def _reduce_scatter(request: Request, op: object, axis: object, sizes: object) -> Call:
    return _scattered(request, axis, sizes, op=as_op(op, request.dtype))


def _scatter(request: Request, root: object, axis: object, sizes: object) -> Call:
    return _scattered(request, axis, sizes, root=as_rank(root, "root", request.size))


def _scattered(request: Request, axis: object, sizes: object, **fields: Any) -> Call:
    dim = as_axis(axis, "axis", request.shape)
    lengths, own = _cut(request, dim, sizes, "sizes")
    return request.call(_resized(request.shape, dim, own), axis=dim, sizes=lengths, **fields)


def _gather(request: Request, root: object, axis: object, sizes: object) -> Call:
    return _gathered(request, axis, sizes, root=as_rank(root, "root", request.size))


def _gathered(request: Request, axis: object, sizes: object, **fields: Any) -> Call:
    shape = request.shape or (1,)
    dim = as_axis(axis, "axis", shape)
    lengths, total = _join(request, dim, shape[dim], sizes, "sizes")
    return request.call(_resized(shape, dim, total), axis=dim, sizes=lengths, **fields)


def _all_to_all(
    request: Request,
    split_axis: object,
    concat_axis: object,
    send_sizes: object,
    recv_sizes: object,
) -> Call:
    split = as_axis(split_axis, "split_axis", request.shape)
    concat = as_axis(concat_axis, "concat_axis", request.shape)
    sent, own = _cut(request, split, send_sizes, "send_sizes")
    if send_sizes is not None and recv_sizes is None:
        # The result's shape is unknown until the ranks have told each other their sizes.
        return request.call(None, axis=split, concat_axis=concat, send_sizes=sent)
    own_block = _resized(request.shape, split, own)
    received, total = _join(request, concat, own_block[concat], recv_sizes, "recv_sizes")
    return request.call(
        _resized(own_block, concat, total),
        axis=split,
        concat_axis=concat,
        send_sizes=sent,
        recv_sizes=received,
    )


def _send(request: Request, dst: object, tag: object) -> Call:
    return request.call(None, dst=as_rank(dst, "dst", request.size), tag=as_tag(tag))


def _recv(request: Request, src: object, tag: object) -> Call:
    return request.call(request.shape, src=as_rank(src, "src", request.size), tag=as_tag(tag))


def _cut(request: Request, dim: int, sizes: object, name: str) -> tuple[Sizes, int]:
    """Each rank's part of x along `dim` (None if they are equal), and this rank's."""
    length = request.shape[dim]
    if sizes is None:
        if length % request.size:
            raise ValueError(
                f"x has length {length} along axis {dim}, which {request.size} ranks cannot "
                f"share equally; pass {name}= with each rank's length"
            )
        return None, length // request.size
    lengths = as_sizes(sizes, name, request.size)
    if sum(lengths) != length:
        raise ValueError(
            f"{name}={format_numbers(lengths)} adds up to {sum(lengths)}, but x has length "
            f"{length} along axis {dim}; make them add up to {length}"
        )
    return _if_uneven(lengths), lengths[request.rank]


def _join(request: Request, dim: int, own: int, sizes: object, name: str) -> tuple[Sizes, int]:
    """Each rank's part of the result along `dim` (None if they are equal), and their sum."""
    if sizes is None:
        return None, own * request.size
    lengths = as_sizes(sizes, name, request.size)
    if lengths[request.rank] != own:
        raise ValueError(
            f"{name}={format_numbers(lengths)} gives this rank length {lengths[request.rank]}, "
            f"but its own part has length {own} along axis {dim}; "
            f"set {name}[{request.rank}] to {own}"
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

_MOST_REMEMBERED = 4096
# Exact types, because True and 1.0 equal 1 and would otherwise pass for it.
_PLAIN_TYPES = frozenset({int, str, type(None)})
_remembered: dict[tuple[object, ...], Call] = {}


def plan(
    kind: str,
    rank: int,
    world_ranks: tuple[int, ...],
    x: Any,
    site: Site,
    args: tuple[object, ...],
    purpose: str | Launch | None,
) -> Call:
    """The call that `args` ask for on an array like `x`."""
    if not _PLAIN_TYPES.issuperset(map(type, args)):
        request = Request(kind, rank, world_ranks, x.shape, x.dtype, site, purpose)
        return PLANNERS[kind](request, *args)
    # The remembered Call keeps world_ranks alive, so that id is not reused.
    key = kind, id(world_ranks), x.shape, x.dtype, site, args, purpose
    call = _remembered.get(key)
    if call is None:
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        request = Request(kind, rank, world_ranks, x.shape, x.dtype, site, purpose)
        call = _remembered[key] = PLANNERS[kind](request, *args)
    return call
