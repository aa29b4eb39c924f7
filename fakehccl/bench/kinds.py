"""The calls that can be timed, and what each must give."""

from collections.abc import Callable
from typing import NamedTuple

from collectives import Communicator
from collectives.arrays import Array

Part = tuple[int | None, int]
"""A stretch of a result: whose input it comes from (None: all, reduced), and from which block."""


class Kind(NamedTuple):
    """A size counts the whole buffer, as in nccl-tests. Some calls cut it into a block a rank."""

    run: Callable[[Communicator, Array, Array | None, str, int], object]
    """Takes the input, `out`, the op and the root."""
    result: Callable[[int, int, int], list[Part]]
    """For a rank, the number of ranks and the root. Empty where the rank gets nothing."""
    bus_factor: Callable[[int], float]
    """From algorithm bandwidth to bus bandwidth, for a number of ranks."""
    has_blocks: bool = False
    gives_one_block: bool = False
    has_op: bool = False
    has_root: bool = False


def _others_share(size: int) -> float:
    return (size - 1) / size


def _from_each(size: int, block: int) -> list[Part]:
    return [(rank, block) for rank in range(size)]


def _shift(comm: Communicator, x: Array, out: Array | None, op: str, root: int) -> object:
    return comm.sendrecv(x, (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size, out=out)


KINDS = {
    "all_reduce": Kind(
        lambda comm, x, out, op, root: comm.all_reduce(x, op, out=out),
        lambda rank, size, root: [(None, 0)],
        lambda size: 2 * _others_share(size),
        has_op=True,
    ),
    "all_gather": Kind(
        lambda comm, x, out, op, root: comm.all_gather(x, out=out),
        lambda rank, size, root: _from_each(size, 0),
        _others_share,
        has_blocks=True,
        gives_one_block=True,
    ),
    "reduce_scatter": Kind(
        lambda comm, x, out, op, root: comm.reduce_scatter(x, op, out=out),
        lambda rank, size, root: [(None, rank)],
        _others_share,
        has_blocks=True,
        has_op=True,
    ),
    "all_to_all": Kind(
        lambda comm, x, out, op, root: comm.all_to_all(x, out=out),
        lambda rank, size, root: _from_each(size, rank),
        _others_share,
        has_blocks=True,
    ),
    "broadcast": Kind(
        lambda comm, x, out, op, root: comm.broadcast(x, root, out=out),
        lambda rank, size, root: [(root, 0)],
        lambda size: 1,
        has_root=True,
    ),
    "reduce": Kind(
        lambda comm, x, out, op, root: comm.reduce(x, op, root, out=out),
        lambda rank, size, root: [(None, 0)] if rank == root else [],
        lambda size: 1,
        has_op=True,
        has_root=True,
    ),
    "scatter": Kind(
        lambda comm, x, out, op, root: comm.scatter(x, root, out=out),
        lambda rank, size, root: [(root, rank)],
        _others_share,
        has_blocks=True,
        has_root=True,
    ),
    "gather": Kind(
        lambda comm, x, out, op, root: comm.gather(x, root, out=out),
        lambda rank, size, root: _from_each(size, 0) if rank == root else [],
        _others_share,
        has_blocks=True,
        gives_one_block=True,
        has_root=True,
    ),
    "sendrecv": Kind(_shift, lambda rank, size, root: [((rank - 1) % size, 0)], lambda size: 1),
}
