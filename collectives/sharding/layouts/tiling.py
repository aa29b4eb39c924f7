"""A layout applied to a shape, for all ranks at once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np

from collectives.sharding.layouts.boxes import Box, Boxes, Integers, chunk
from collectives.sharding.layouts.mesh import Mesh


@dataclass(frozen=True, eq=False)
class Tiling:
    """An array as a grid of pieces, numbered row-major.

    Along a dim, piece i runs from `edges[dim][i]` to `edges[dim][i + 1]`. Each piece is the sum
    of one or more terms, and each term is held by one or more replicas.
    """

    mesh: Mesh
    cut_axes: tuple[tuple[int, ...], ...]
    edges: tuple[Integers, ...]
    summed_axes: tuple[int, ...]

    @property
    def replica_axes(self) -> tuple[int, ...]:
        """The axes along which ranks hold copies."""
        used = set(self.summed_axes).union(*self.cut_axes)
        return tuple(a for a, length in enumerate(self.mesh.shape) if a not in used and length > 1)

    @property
    def grid(self) -> tuple[int, ...]:
        """How many pieces there are along each dim."""
        return tuple(len(edges) - 1 for edges in self.edges)

    @cached_property
    def holders(self) -> Integers:
        """The ranks, indexed by piece, term and replica."""
        count = self.mesh._count
        axes = [*chain(*self.cut_axes), *self.summed_axes, *self.replica_axes]
        ranks = self.mesh._ranks_at(self.mesh._offsets(axes))
        return ranks.reshape(-1, count(self.summed_axes), count(self.replica_axes))

    @cached_property
    def boxes(self) -> Boxes:
        """The box of each piece."""
        starts, stops = np.empty((2, len(self.edges), len(self.holders)), dtype=np.int64)
        before = 1
        for dim, edges in enumerate(self.edges):
            starts[dim].reshape(before, len(edges) - 1, -1)[...] = edges[:-1, None]
            stops[dim].reshape(before, len(edges) - 1, -1)[...] = edges[1:, None]
            before *= len(edges) - 1
        return Boxes(starts, stops)

    def pieces_in(self, box: Box) -> Integers:
        """The pieces that have an element in `box`, in order."""
        pieces = np.zeros(1, dtype=np.int64)
        for span, edges in zip(box, self.edges, strict=True):
            touched = np.maximum(edges[:-1], span.start) < np.minimum(edges[1:], span.stop)
            pieces = np.add.outer(pieces * len(touched), np.flatnonzero(touched)).ravel()
        return pieces

    def cut(self, dim: int, axes: Sequence[int]) -> "Tiling":
        """Let `axes`, which cut nothing yet, cut each piece of `dim` into ceiling-size chunks."""
        cut_axes, edges = list(self.cut_axes), list(self.edges)
        for axis in axes:
            count = self.mesh.shape[axis]
            starts, stops = edges[dim][:-1, None], edges[dim][1:, None]
            edges[dim] = np.append(chunk(starts, stops, count, np.arange(count)).starts, stops[-1])
            cut_axes[dim] += (axis,)
        summed = tuple(axis for axis in self.summed_axes if axis not in axes)
        return Tiling(self.mesh, tuple(cut_axes), tuple(edges), summed)

    def with_leading_dim(self, length: int, axes: Sequence[int]) -> "Tiling":
        """The tiling of an array that has one more dim, in front, which `axes` cut."""
        whole = np.array([0, length], dtype=np.int64)
        longer = replace(self, cut_axes=((), *self.cut_axes), edges=(whole, *self.edges))
        return longer.cut(0, axes)


class Holdings:
    """What each of `ranks` holds under a tiling. `ranks` is sorted, and a row is an index into it.

    A rank outside the mesh has piece -1 and an empty box.
    """

    def __init__(self, tiling: Tiling, ranks: Integers) -> None:
        self.tiling = tiling
        self.ranks = ranks
        self.holders: Integers = np.searchsorted(ranks, tiling.holders)
        pieces, self.terms, self.replicas = self.holders.shape
        self.piece = np.full(len(ranks), -1, dtype=np.int64)
        self.term, self.replica = np.zeros((2, len(ranks)), dtype=np.int64)
        self.piece[self.holders] = np.arange(pieces)[:, None, None]
        self.term[self.holders] = np.arange(self.terms)[:, None]
        self.replica[self.holders] = np.arange(self.replicas)
        self.boxes = tiling.boxes[self.piece]
        self.boxes.starts[:, self.piece < 0] = self.boxes.stops[:, self.piece < 0] = 0

    def coords(self, axis: int) -> Integers:
        """Each row's index along one axis of the mesh."""
        mesh = self.tiling.mesh
        coords = np.zeros_like(self.piece)
        along = self._rows_in_mesh_order.reshape(-1, mesh.shape[axis], mesh._strides[axis])
        coords[along] = np.arange(mesh.shape[axis])[:, None]
        return coords

    @cached_property
    def _rows_in_mesh_order(self) -> Integers:
        mesh = self.tiling.mesh
        return np.searchsorted(self.ranks, mesh._ranks_at(np.arange(mesh.size)))

    @property
    def covers_all_ranks(self) -> bool:
        """Whether no rank is outside the mesh."""
        return self.holders.size == len(self.ranks)
