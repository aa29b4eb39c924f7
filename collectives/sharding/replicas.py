"""Finding out whether ranks that should hold copies really do."""

import hashlib
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collectives.communicator import Communicator
from collectives.errors import MismatchError
from collectives.placeholder import Placeholder
from collectives.sharding.boxes import box_shape, format_box, global_index
from collectives.sharding.layout import Layout
from collectives.sharding.shards import Local
from collectives.wording import format_ranks

_DIGEST_BYTES = 16
_CHUNK = 2**16
_MOST_LINES = 8


def check_replicas(
    comm: Communicator,
    local: Local | None,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    layout: Layout,
) -> None:
    """Raise `MismatchError` on every rank if replicas differ. While they agree, only digests move."""
    tiling = layout._tiling(shape)
    if not tiling.replica_axes:
        return
    digests = comm.all_gather(_digest(local))
    if isinstance(digests, Placeholder):
        return
    holders = tiling.holders.reshape(-1, tiling.holders.shape[-1])
    found = digests.reshape(comm.size, _DIGEST_BYTES)[holders]
    unequal = np.flatnonzero((found != found[:, :1]).any(axis=(1, 2)))
    if not unequal.size:
        return
    camps: dict[bytes, list[int]] = defaultdict(list)
    for rank, digest in zip(holders[unequal[0]].tolist(), found[unequal[0]], strict=True):
        camps[digest.tobytes()].append(rank)
    lines = _describe(comm, local, dtype, shape, layout, sorted(map(sorted, camps.values())))
    if unequal.size > 1:
        others = format_ranks(sorted(holders[unequal[1:]].ravel().tolist()))
        lines.append(f"Replicas of other shards differ too, among {others}.")
    lines.append("If these are terms of a sum, give the layout partial= for their axis.")
    raise MismatchError("\n".join(lines))


def _describe(
    comm: Communicator,
    local: Local | None,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    layout: Layout,
    camps: list[list[int]],
) -> list[str]:
    """Show where each camp of agreeing ranks first departs from the largest. All ranks call."""
    camps = sorted(camps, key=len, reverse=True)
    box = layout.box(shape, camps[0][0])
    assert box is not None

    def shard_of(rank: int) -> NDArray[Any]:
        template = Placeholder(box_shape(box), dtype)
        shard: NDArray[Any] = comm.broadcast(local if comm.rank == rank else template, root=rank)
        return shard

    usual = shard_of(camps[0][0])
    lines = [f"replicas of {format_box(box)} differ under {layout}"]
    for camp in camps[1 : _MOST_LINES + 1]:
        other = shard_of(camp[0])
        differs = (other != usual) & ((other == other) | (usual == usual))
        index = tuple(map(int, np.unravel_index(differs.argmax(), usual.shape)))
        lines.append(
            f"  at {global_index(box, index)}: {other[index]!s} on {format_ranks(camp)}, "
            f"but {usual[index]!s} on {format_ranks(camps[0])}"
        )
    if rest := [rank for camp in camps[_MOST_LINES + 1 :] for rank in camp]:
        lines.append(f"  and yet other values on {format_ranks(sorted(rest))}")
    return lines


def _digest(local: Local | None) -> Local:
    if isinstance(local, Placeholder):
        return Placeholder((_DIGEST_BYTES,), np.uint8)
    hasher = hashlib.sha256()
    if local is not None:
        flat = local.reshape(-1)
        for start in range(0, flat.size, _CHUNK):
            hasher.update(_canonical(flat[start : start + _CHUNK]).tobytes())
    return np.frombuffer(hasher.digest(), np.uint8, count=_DIGEST_BYTES)


def _canonical(values: NDArray[Any]) -> NDArray[Any]:
    """Give equal values equal bits: one zero and one NaN."""
    if values.dtype.kind in "iu":
        return values
    with np.errstate(all="ignore"):
        zero = np.zeros((), values.dtype)
        return np.where(values == values, values + zero, np.array(np.nan).astype(values.dtype))
