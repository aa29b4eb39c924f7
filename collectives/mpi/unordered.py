"""MPI's own reductions, for `ordered=False`."""

from typing import Any

import numpy as np
from mpi4py import MPI

from collectives._calls.reduction import divide
from collectives.call import Call
from collectives.mpi.moves import LONGEST_MESSAGE
from collectives.mpi.progress import Phases

_OPS = {"sum": MPI.SUM, "avg": MPI.SUM, "prod": MPI.PROD, "max": MPI.MAX, "min": MPI.MIN}

# Only the order may differ from the fold. That leaves out narrow integers, whose sums Open MPI
# saturates; 16-bit floats, which MPI lacks; and the max and min of floats, where MPICH drops NaN.
_TRUSTED = frozenset(
    {(np.dtype(code), op) for code in ("i4", "i8") for op in ("sum", "prod", "max", "min")}
    | {(np.dtype(code), op) for code in ("f4", "f8", "c8", "c16") for op in ("sum", "avg", "prod")}
)


def mpi_can_reduce(call: Call, data: Any) -> bool:
    return (call.dtype, call.op) in _TRUSTED and data.nbytes <= LONGEST_MESSAGE


def reduce_unordered(comm: MPI.Intracomm, call: Call, data: Any, out: Any) -> Phases:
    assert call.op is not None
    op = _OPS[call.op]
    # MPI does arithmetic only on aligned memory, which an array in a packed file may not be.
    # And MPICH takes an empty `out` at the address of `data` for an overlap.
    sent = data if data.flags.aligned else data.copy()
    total = out if out is None or (out.flags.aligned and out.size) else np.empty_like(out)
    if call.kind == "all_reduce":
        yield [comm.Iallreduce(MPI.IN_PLACE if total is sent else sent, total, op)]
    elif call.root is not None:
        yield [comm.Ireduce(sent, total, op, call.root)]
    else:
        yield [comm.Ireduce_scatter(sent, total, call.send_counts, op)]
    if total is not out:
        out[...] = total
    if call.op == "avg" and out is not None and len(call.world_ranks) > 1:
        with np.errstate(all="ignore"):
            divide(out, len(call.world_ranks))
