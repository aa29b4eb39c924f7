"""Turns one of torch's calls into an i-form of a Communicator."""

from collections.abc import Sequence
from typing import Any

import torch

from collectives.adapters.torch.pending import Pending, Posted, Route, Work
from collectives.adapters.torch.private import premultiplier
from collectives.adapters.torch.tensors import Landing, joined, view
from collectives.communicator import Communicator
from collectives.errors import UnsupportedError
from collectives.placeholder import Placeholder

__tracebackhide__ = True

Tensors = Sequence[torch.Tensor]

_OPS = {"SUM": "sum", "PRODUCT": "prod", "MAX": "max", "MIN": "min", "AVG": "avg"}


class Poster:
    """Posts the calls of one group on one rank."""

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self.pending = Pending()

    def post(
        self, kind: str, reads: Tensors, writes: Tensors, *, parts: int = 1, **options: Any
    ) -> Work:
        """Start `kind` from the elements of `reads` into those of `writes`.

        Torch asks only that counts agree, so shapes are dropped. A rank that reads nothing
        states the input as `parts` times its result.
        """
        reduces, route, factor = "op" in options, None, None
        with self.comm._dispatcher.turn(kind):
            if "tag" in options:
                route = Route(kind, options.get("dst", options.get("src")), options["tag"])
                self.pending.require_distinct(route)
                options["tag"] = route.folded_tag
            if reduces:
                options["op"], factor = _reduction(options["op"])
                if factor is not None and not reads[0].is_floating_point():
                    raise ValueError(f"PREMUL_SUM would round {reads[0].dtype}; pass floats")
            targets = [view(tensor, reduces=reduces, writes=True) for tensor in writes]
            sources = [view(tensor, reduces=reduces, writes=False) for tensor in reads]
        self.pending.finish_conflicts(sources, targets)

        x = joined(sources) if sources else None
        landing = Landing(targets, x if reads is writes else None) if targets else None
        if landing is not None:
            options["out"] = landing.array
        if x is not None:
            options["x"] = x if factor is None else x * x.dtype.type(factor)
        elif landing is not None and kind != "recv":
            options["x"] = Placeholder((parts * landing.array.size,), landing.array.dtype)
        posted = Posted(getattr(self.comm, f"i{kind}")(**options), sources, targets, landing)
        self.pending.add(posted, route)
        return Work(self.pending, [posted], list(writes))


def _reduction(op: Any) -> tuple[str, float | None]:
    """Our name for `op`, and what to multiply each input by first."""
    name = getattr(op, "op", op).name  # a ReduceOp, or the enum inside one
    if name == "PREMUL_SUM":
        return "sum", premultiplier(op)
    if name not in _OPS:
        raise UnsupportedError(
            f"hccl has no ReduceOp.{name}; use one of {', '.join(_OPS)}, or all_gather and combine"
        )
    return _OPS[name], None
