"""Turns one of torch's calls into a non-blocking call of a Communicator."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch

from collectives._calls.hooks import on_host
from collectives.adapters.torch import machine
from collectives.adapters.torch.pending import Pending, Posted, Route, Work
from collectives.adapters.torch.profiling import profiled
from collectives.adapters.torch.reductions import Reduction, choose_reduction, name_of, sum_sparse
from collectives.adapters.torch.tensors import Landing, joined, view
from collectives.communicator import Communicator
from collectives.errors import UnsupportedError
from collectives.placeholder import Placeholder

__tracebackhide__ = True

Tensors = Sequence[torch.Tensor]


class Poster:
    """Posts the calls of one group on one rank."""

    def __init__(self, comm: Communicator, backend: str, timeout: timedelta) -> None:
        self.comm = comm
        self.backend = backend
        """As the program named it: "nccl", say, or "cpu:gloo,cuda:nccl"."""
        self.pending = Pending(timeout)
        self.posted = 0

    def post(
        self, kind: str, reads: Tensors, writes: Tensors, *, parts: int = 1, **options: Any
    ) -> Work:
        """Start `kind` from the elements of `reads` into those of `writes`.

        Torch asks only that counts agree, so shapes are dropped. A rank that reads nothing
        states the input as `parts` times its result.
        """
        tensors = [*reads, *writes]
        backend = machine.backend_for(self.backend, tensors[0] if tensors else None)
        self.posted += 1
        with on_host(backend == "gloo"), profiled(backend, kind, reads or writes):
            if kind == "all_reduce" and backend == "gloo" and reads[0].is_sparse:
                return self._sum_sparse(reads[0], options["op"])
            return self._post(backend, kind, reads, writes, parts, options)

    def _post(
        self,
        backend: str,
        kind: str,
        reads: Tensors,
        writes: Tensors,
        parts: int,
        options: dict[str, Any],
    ) -> Work:
        reduces, route, reduction = "op" in options, None, Reduction("")
        with self.comm._dispatcher.turn(kind):
            machine.current.check_call(self.comm, backend, [*reads, *writes])
            if "tag" in options:
                route = Route(kind, options.get("dst", options.get("src")), options["tag"])
                self.pending.require_distinct(route)
                options["tag"] = route.folded_tag
            targets = [view(tensor, reduces=reduces, writes=True) for tensor in writes]
            sources = [view(tensor, reduces=reduces, writes=False) for tensor in reads]
            if reduces:
                dtype = sources[0].dtype
                reduction = choose_reduction(options["op"], dtype, backend, self.comm.size)
                options["op"] = reduction.op
        self.pending.finish_conflicts(sources, targets)

        x = joined(sources) if sources else None
        landing = Landing(targets, x if reads is writes else None) if targets else None
        if x is not None:
            options["x"] = x = x if reduction.encode is None else reduction.encode(x)
            if landing is not None and reduction.decode is not None:
                landing.decode_from(x.dtype, reduction.growth, reduction.decode)
            if "sizes" in options:
                options["sizes"] = [reduction.growth * size for size in options["sizes"]]
        elif landing is not None and kind != "recv":
            options["x"] = Placeholder((parts * landing.array.size,), landing.array.dtype)
        if landing is not None:
            options["out"] = landing.array
        posted = Posted(getattr(self.comm, f"i{kind}")(**options), sources, targets, landing)
        self.pending.add(posted, route)
        return Work(self.pending, [posted], list(writes))

    def _sum_sparse(self, tensor: torch.Tensor, op: Any) -> Work:
        with self.comm._dispatcher.turn("all_reduce"):
            if name_of(op) != "SUM":
                raise UnsupportedError("gloo reduces sparse tensors only by SUM; pass a dense one")
        sum_sparse(self.comm, tensor)
        return Work(self.pending, [], [tensor])
