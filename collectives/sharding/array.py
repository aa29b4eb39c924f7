"""An array of which each rank holds one shard."""

import copy
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from collectives._calls.access import checking_call
from collectives._calls.arguments import as_rank
from collectives._calls.arrays import as_array
from collectives._calls.dtypes import as_dtype
from collectives.communicator import Communicator
from collectives.placeholder import Placeholder
from collectives.sharding.errors import LayoutError
from collectives.sharding.events import announce
from collectives.sharding.layouts.boxes import box_shape, format_box
from collectives.sharding.layouts.layout import Layout, check_layout
from collectives.sharding.layouts.mesh import Mesh
from collectives.sharding.operators import Operators
from collectives.sharding.provenance import Exposure, Provenance, now
from collectives.sharding.redistribute import move
from collectives.sharding.replicas import check_replicas
from collectives.sharding.shards import Local, empty_term, private_copy, view

__tracebackhide__ = True

_Subclass = TypeVar("_Subclass", bound="ShardedArray")


class ShardedArray(Operators):
    """An array that a `Layout` cuts over the ranks of a communicator. Each rank holds one shard.

    Make one with `from_global`, `from_local` or `initialize`. Arithmetic, `@` and basic indexing
    call `collectives.kernels`.

    >>> from collectives.sharding import Layout, Mesh, ShardedArray
    >>> def program(comm):
    ...     x = ShardedArray.from_global(comm, np.arange(4), Layout(Mesh(2), (0,)))
    ...     return (10 * x).local.tolist()
    >>> fakehccl.run(program, 2)
    [[0, 10], [20, 30]]
    """

    _comm: Communicator
    _local: Local | None
    _shape: tuple[int, ...]
    _layout: Layout
    _dtype: np.dtype[Any]
    _provenance: Provenance

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("make a ShardedArray with from_global, from_local or initialize")

    @staticmethod
    def from_global(
        comm: Communicator,
        array: ArrayLike | Placeholder,
        layout: Layout,
        *,
        root: int | None = None,
    ) -> "ShardedArray":
        """Make a sharded array from a whole array.

        Args:
            comm: the communicator that the mesh's ranks belong to.
            array: the whole array. With `root`, other ranks need only its shape and dtype, and
                may pass a `Placeholder`.
            layout: how to cut it. With a pending sum, the first rank along the partial axes gets
                the values and the others get zeros.
            root: the rank whose copy is sent; every rank of `comm` must then call this. By
                default each rank slices its own copy, with no communication.

        >>> from collectives.sharding import Layout, Mesh, ShardedArray
        >>> def program(comm):
        ...     whole = np.arange(4) if comm.rank == 0 else np.zeros(4, int)
        ...     x = ShardedArray.from_global(comm, whole, Layout(Mesh(2), (0,)), root=0)
        ...     return x.local.tolist()
        >>> fakehccl.run(program, 2)
        [[0, 1], [2, 3]]
        """
        check_communicator(comm)
        if root is not None:
            return _sent_from(comm, root, array, layout)._from_outside()
        whole = as_array(array, "array")
        shape = checked_shape(comm, whole.shape, layout)
        local: Local | None
        if (box := layout.box(shape, comm.rank)) is None:
            local = None
        elif layout._holds_later_term(comm.rank) and not isinstance(whole, Placeholder):
            local = empty_term(box_shape(box), whole.dtype)
        else:
            local = private_copy(view(whole, box))
        return ShardedArray._adopt(comm, local, shape, layout, whole.dtype)._from_outside()

    @staticmethod
    def from_local(
        comm: Communicator,
        local: ArrayLike | Placeholder | None,
        shape: Iterable[int],
        layout: Layout,
        *,
        dtype: DTypeLike | None = None,
    ) -> "ShardedArray":
        """Make a sharded array from a copy of each rank's shard, with no communication.

        Args:
            comm: the communicator that the mesh's ranks belong to.
            local: this rank's shard, or None on a rank outside the mesh.
            shape: the shape of the whole array.
            layout: how the array is cut.
            dtype: the array's dtype. Only ranks outside the mesh need it.

        >>> from collectives.sharding import Layout, Mesh, ShardedArray
        >>> def program(comm):
        ...     x = ShardedArray.from_local(comm, [comm.rank] * 2, (4,), Layout(Mesh(2), (0,)))
        ...     return x.to_global().tolist()
        >>> fakehccl.run(program, 2)[0]
        [0, 0, 1, 1]
        """
        lengths = checked_shape(comm, shape, layout)
        shard = None if local is None else as_array(local, "local")
        if dtype is not None:
            stated = as_dtype(dtype)
        elif shard is not None:
            stated = shard.dtype
        elif comm.rank not in layout.mesh:
            raise TypeError(
                f"rank {comm.rank} is outside {layout.mesh} and has no shard, so it needs dtype="
            )
        else:
            stated = np.dtype(float)  # never used: the missing shard is refused below
        result = ShardedArray._adopt(comm, None, lengths, layout, stated)
        result._check_shard(shard)
        result._local = None if shard is None else private_copy(shard)
        return result._from_outside()

    @staticmethod
    def _adopt(
        comm: Communicator,
        local: Local | None,
        shape: tuple[int, ...],
        layout: Layout,
        dtype: np.dtype[Any],
    ) -> "ShardedArray":
        """Wrap a valid shard that nothing else refers to, with no check and no copy."""
        self = object.__new__(ShardedArray)
        self._comm, self._local, self._shape = comm, local, shape
        self._layout, self._dtype = layout, dtype
        self._provenance = Provenance()
        return self

    @property
    def comm(self) -> Communicator:
        """The communicator that the mesh's ranks belong to."""
        return self._comm

    @property
    def layout(self) -> Layout:
        """How the array is cut."""
        return self._layout

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole array."""
        return self._shape

    @property
    def ndim(self) -> int:
        """The number of dims."""
        return len(self._shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the elements."""
        return self._dtype

    @property
    def local(self) -> Any:
        """This rank's shard: a private, writable array in C order, or None outside the mesh.

        In a dry run, a shard that depends on other ranks is a `Placeholder`. Assigning takes a
        copy, of the same shape and dtype.
        """
        self._expose()
        return self._local

    @local.setter
    def local(self, value: ArrayLike | Placeholder | None) -> None:
        shard = None if value is None else as_array(value, "local")
        self._check_shard(shard)
        if shard is not self._local:  # `x.local += 1` assigns the shard to itself
            self._provenance.expose(self._local)
            self._local = None if shard is None else private_copy(shard)
            self._from_outside()

    def redistribute(self, layout: Layout) -> "ShardedArray":
        """Return the same array in another layout. Every rank of `comm` must call this.

        Unless a sum is pending, each rank receives only the elements that it does not hold yet.

        Args:
            layout: the new layout. It may be on another mesh, or on other ranks of `comm`.

        >>> from collectives.sharding import Layout, Mesh, ShardedArray
        >>> rows, columns = Layout(Mesh(2), (0, None)), Layout(Mesh(2), (None, 0))
        >>> def program(comm):
        ...     x = ShardedArray.from_global(comm, [[1, 2], [3, 4]], rows)
        ...     return x.redistribute(columns).local.tolist()
        >>> fakehccl.run(program, 2)
        [[[1], [3]], [[2], [4]]]
        """
        with checking_call(self._comm, "redistribute"):
            checked_shape(self._comm, self._shape, layout)
        result = self._moved(layout)
        announce(Move(self, result))
        return result

    def to_global(self, check: bool = True) -> Any:
        """Return the whole array on every rank. Every rank of `comm` must call this.

        Args:
            check: compare replicas first, and raise a `MismatchError` that names any that differ.

        >>> from collectives.sharding import Layout, Mesh, ShardedArray
        >>> def program(comm):
        ...     x = ShardedArray.from_local(comm, [comm.rank], (2,), Layout(Mesh(2), (0,)))
        ...     return x.to_global().tolist()
        >>> fakehccl.run(program, 2)
        [[0, 1], [0, 1]]
        """
        announce(Exposure(self))
        if check:
            check_replicas(self._comm, self._local, self._dtype, self._shape, self._layout)
        return self._shard_under(Layout(Mesh(self._comm.size), [None] * self.ndim))

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "a ShardedArray is not a numpy array; use .local for this rank's shard, "
            "or call .to_global() on every rank for the whole"
        )

    def __bool__(self) -> bool:
        """The truth of the only element, as in numpy. It never communicates."""
        check_one_element(self, self._shape)
        if self._layout._summed_axes:
            problem = "is a pending sum, of which this rank has only a term"
        elif self._local is None or self._local.size == 0:
            problem = f"has no element on rank {self._comm.rank}"
        else:
            return bool(self._local)
        raise ValueError(
            f"{self!r} {problem}, so its truth value is unknown here; test x.to_global() on every "
            "rank, or write `x is not None` to ask whether there is an array"
        )

    def __copy__(self) -> "ShardedArray":
        same = self._as(type(self))
        announce(Move(self, same))
        return same

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedArray":
        """A tape treats this as a read of the values: the copy may become another parameter."""
        announce(Exposure(self))
        attributes = copy.deepcopy(vars(self), memo) | {"_provenance": Provenance()}
        return self._as(type(self), **attributes)._from_outside()

    def __repr__(self) -> str:
        return f"ShardedArray({self._dtype}{list(self._shape)}, {self._layout})"

    def _as(self, subclass: type[_Subclass], **attributes: object) -> _Subclass:
        """The same shard, not copied, in a subclass that has further `attributes`."""
        extended = object.__new__(subclass)
        vars(extended).update(vars(self), **attributes)
        return extended

    def _expose(self) -> None:
        self._provenance.expose(self._local)
        announce(Exposure(self))

    def _from_outside(self) -> "ShardedArray":
        """Note that this array has just taken values which no kernel computed, and return it."""
        self._provenance.entered = now()
        return self

    def _copy(self) -> "ShardedArray":
        """A private copy, which no tape links to this array."""
        local = None if self._local is None else private_copy(self._local)
        return ShardedArray._adopt(self._comm, local, self._shape, self._layout, self._dtype)

    def _moved(self, layout: Layout) -> "ShardedArray":
        """Like `redistribute`, but the layout is not checked and tapes do not record it."""
        local = self._shard_under(layout)
        return ShardedArray._adopt(self._comm, local, self._shape, layout, self._dtype)

    def _shard_under(self, layout: Layout) -> Local | None:
        return move(self._comm, self._local, self._dtype, self._shape, self._layout, layout)

    def _check_shard(self, shard: Local | None) -> None:
        rank = self._comm.rank
        box = self._layout.box(self._shape, rank)
        given = "None" if shard is None else f"of shape {shard.shape}"
        if box is None and shard is not None:
            raise LayoutError(
                f"rank {rank} is outside {self._layout.mesh}, so local must be None, not {given}"
            )
        if box is not None and (shard is None or shard.shape != box_shape(box)):
            raise LayoutError(
                f"under {self._layout}, rank {rank} holds {format_box(box)} of an array of shape "
                f"{self._shape}, so local must be of shape {box_shape(box)}, not {given}"
            )
        if shard is not None and shard.dtype != self._dtype:
            raise TypeError(
                f"the array is {self._dtype}, but local is {shard.dtype}; convert it with astype"
            )


@dataclass(frozen=True, eq=False)
class Move:
    """An event: `result` has the values of `source`, perhaps in another layout."""

    source: ShardedArray
    result: ShardedArray


def replicated(comm: Communicator, array: ArrayLike | Placeholder) -> ShardedArray:
    """A replicated ShardedArray, made from each rank's own copy of `array`."""
    whole = as_array(array, "array")
    return ShardedArray.from_global(comm, whole, Layout(Mesh(comm.size), [None] * whole.ndim))


def _sent_from(
    comm: Communicator, root: int, array: ArrayLike | Placeholder, layout: Layout
) -> ShardedArray:
    with checking_call(comm, "from_global"):
        whole = as_array(array, "array")
        shape = checked_shape(comm, whole.shape, layout)
        source = Layout(Mesh(1, ranks=[as_rank(root, "root", comm.size)]), [None] * len(shape))
    local = move(comm, whole if comm.rank == root else None, whole.dtype, shape, source, layout)
    return ShardedArray._adopt(comm, local, shape, layout, whole.dtype)


def check_one_element(x: object, shape: tuple[int, ...]) -> None:
    """Raise ValueError unless `x`, of this shape, can have a truth value."""
    if (size := math.prod(shape)) != 1:
        raise ValueError(
            f"the truth value of {x!r} is ambiguous, as it has {size} elements; use "
            "x.to_global().any() or .all(), or write `x is not None` to ask whether there is an "
            "array"
        )


def check_communicator(comm: object) -> None:
    """Raise TypeError unless `comm` is a Communicator."""
    if not isinstance(comm, Communicator):
        raise TypeError(f"comm must be a Communicator, not {type(comm).__name__}")


def checked_shape(comm: Communicator, shape: Iterable[int], layout: Layout) -> tuple[int, ...]:
    """Return `shape` as a tuple, or raise unless `layout` fits both it and `comm`."""
    check_communicator(comm)
    check_layout(layout)
    layout.mesh._check_within(comm.size)
    return layout._fit(shape)
