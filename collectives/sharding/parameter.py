"""A named array that takes its layout from the first kernel that uses it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from collectives._calls.dtypes import as_dtype
from collectives.communicator import Communicator
from collectives.placeholder import Placeholder, derived_placeholder
from collectives.sharding.array import ShardedArray, check_one_element, checked_shape, replicated
from collectives.sharding.errors import LayoutError, as_shape
from collectives.sharding.events import announce
from collectives.sharding.initializers import check_draw, draw_box
from collectives.sharding.layouts.dist_attr import TensorDistAttr, read_dist_attr
from collectives.sharding.layouts.layout import Layout
from collectives.sharding.layouts.mesh import Mesh
from collectives.sharding.operators import Operators
from collectives.sharding.provenance import Exposure


class Parameter(Operators):
    """A named, trainable sharded array. Give it either `array`, or `init` and `shape`.

    Args:
        comm: the communicator whose ranks hold it.
        name: used in reports, in optimiser state and to seed `init`.
        array: a ShardedArray, or a whole array of which each rank slices its own copy.
        init: "zeros", "ones", "uniform" or "normal". Each rank computes only its own shard.
        shape: the shape of the whole array.
        dtype: by default that of `array`, or float32.
        seed: with `name`, determines the random values. They do not depend on the layout.
        scale, shift: each value of `init` becomes `value * scale + shift`.
        layout: how to cut it. By default, as the first kernel that uses it does.

    >>> from collectives.sharding import Layout, Mesh, Parameter
    >>> def program(comm):
    ...     columns = Layout(Mesh(2), (None, 0))
    ...     w = Parameter(comm, "w", init="normal", shape=(64, 256), scale=0.02, layout=columns)
    ...     return w.local.shape
    >>> fakehccl.run(program, 2)
    [(64, 128), (64, 128)]
    """

    name: str
    comm: Communicator
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    dist_attr: TensorDistAttr

    def __init__(
        self,
        comm: Communicator,
        name: str,
        array: ArrayLike | Placeholder | ShardedArray | None = None,
        *,
        init: str | None = None,
        shape: Iterable[int] | None = None,
        dtype: DTypeLike | None = None,
        seed: int = 0,
        scale: float = 1.0,
        shift: float = 0.0,
        layout: Layout | None = None,
    ) -> None:
        if not isinstance(comm, Communicator) or not isinstance(name, str):
            kinds = f"{type(comm).__name__} and {type(name).__name__}"
            raise TypeError(f"a Parameter starts with a Communicator and a name, not {kinds}")
        if (array is None) == (init is None) or (array is None and shape is None):
            raise TypeError(f"Parameter {name!r} needs either an array, or init= and shape=")
        if init is None and (scale, shift) != (1, 0):
            raise TypeError(f"scale= and shift= go with init=; scale the array of {name!r} itself")
        self.comm, self.name = comm, name
        self._is_placed = False
        self._from_full_array = init is None and not isinstance(array, ShardedArray)
        # None until `init` has been drawn. A whole array is kept replicated until it has a layout.
        self._value: ShardedArray | None = None
        if init is not None and shape is not None:
            self.shape = as_shape(shape)
            self.dtype = check_draw(init, seed, "float32" if dtype is None else dtype, scale, shift)
            self._draw = partial(
                draw_box,
                init,
                self.shape,
                seed=seed,
                dtype=self.dtype,
                name=name,
                scale=scale,
                shift=shift,
            )
        else:
            self._value = self._own_copy(array, dtype)
            self.shape, self.dtype = self._value.shape, self._value.dtype
            if shape is not None and as_shape(shape) != self.shape:
                raise ValueError(
                    f"{name!r} was given shape={shape}, but its array has {self.shape}"
                )
        self.dist_attr = read_dist_attr(None, len(self.shape))
        if layout is not None:
            self._place(layout)

    @property
    def ndim(self) -> int:
        """The number of dims."""
        return len(self.shape)

    @property
    def layout(self) -> Layout | None:
        """How the parameter is cut, or None until `layout=` or a kernel has set that."""
        return self._placed.layout if self._is_placed else None

    @property
    def local(self) -> Any:
        """This rank's shard, or None outside the mesh or while the parameter has no layout.

        An update replaces the array, so one that was read earlier keeps the old values.
        """
        announce(Exposure(self))
        return self._placed.local if self._is_placed else None

    @local.setter
    def local(self, value: ArrayLike | Placeholder | None) -> None:
        old = self._placed
        self._value = ShardedArray.from_local(
            self.comm, value, old.shape, old.layout, dtype=old.dtype
        )

    def assign(self, value: ArrayLike | Placeholder | ShardedArray) -> None:
        """Replace the values, and keep the layout. Every rank of `comm` must call this.

        Args:
            value: a whole array or a ShardedArray to copy, of the same shape and dtype.

        >>> from collectives.sharding import Layout, Mesh, Parameter
        >>> def program(comm):
        ...     w = Parameter(comm, "w", [0.0, 0.0], layout=Layout(Mesh(2), (0,)))
        ...     w.assign([1.0, 2.0])
        ...     return w.local.tolist()
        >>> fakehccl.run(program, 2)
        [[1.0], [2.0]]
        """
        new = self._own_copy(value, None)
        if (new.shape, new.dtype) != (self.shape, self.dtype):
            raise ValueError(
                f"Parameter {self.name!r} is {self.dtype}{list(self.shape)}, "
                f"so it cannot be assigned {new.dtype}{list(new.shape)}"
            )
        self._from_full_array = self._from_full_array and not isinstance(value, ShardedArray)
        self._value = new._moved(self._placed.layout)._from_outside() if self._is_placed else new

    def to_global(self, check: bool = True) -> Any:
        """Return the whole array on every rank. Every rank of `comm` must call this.

        Args:
            check: compare replicas first, and raise a `MismatchError` that names any that differ.

        >>> from collectives.sharding import Layout, Mesh, Parameter
        >>> def program(comm):
        ...     w = Parameter(comm, "w", init="ones", shape=(2,), layout=Layout(Mesh(2), (0,)))
        ...     return w.to_global().tolist()
        >>> fakehccl.run(program, 2)
        [[1.0, 1.0], [1.0, 1.0]]
        """
        announce(Exposure(self))
        if self._value is None:
            return self._draw(tuple(slice(0, length) for length in self.shape))
        return self._value.to_global(check)

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(f"Parameter {self.name!r} is not a numpy array; use .local or .to_global()")

    def __bool__(self) -> bool:
        check_one_element(self, self.shape)
        if self._value is None:
            return bool(self._draw((slice(0, 1),) * self.ndim))
        return bool(self._value)

    def _refuse_update(self, other: object) -> NoReturn:
        raise TypeError(
            f"an operator such as -= would rebind the variable and leave Parameter {self.name!r} "
            "as it is; use an optimiser, .assign(), or .local -= ..."
        )

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = __imatmul__ = _refuse_update

    def __repr__(self) -> str:
        return (
            f"Parameter({self.name!r}, {self.dtype}{list(self.shape)}, {self.layout or 'unplaced'})"
        )

    # What follows is for the rest of the library.

    @property
    def _placed(self) -> ShardedArray:
        if self._value is None or not self._is_placed:
            raise ValueError(f"Parameter {self.name!r} has no shards until a kernel uses it")
        return self._value

    @property
    def _current_layout(self) -> Layout | None:
        """Where the values are now, or None if every rank can make any slice by itself."""
        if self._value is None or (self._from_full_array and not self._is_placed):
            return None
        return self._value.layout

    def _place(self, layout: Layout) -> None:
        """Fix the layout, unless it is fixed already."""
        if self._is_placed:
            return
        checked_shape(self.comm, self.shape, layout)
        if layout._summed_axes:
            raise LayoutError(f"Parameter {self.name!r} cannot have a pending sum, as {layout} has")
        self._value, self._is_placed = self._value_under(layout), True

    def _value_under(self, layout: Layout) -> ShardedArray:
        """A copy of the present value in `layout`. This does not place the parameter."""
        if self._value is None:
            box = layout.box(self.shape, self.comm.rank)
            local: NDArray[Any] | None = None if box is None else self._draw(box)
            return ShardedArray._adopt(self.comm, local, self.shape, layout, self.dtype)
        moved = self._value._moved(layout)
        moved._provenance.entered = self._value._provenance.entered
        return moved

    def _snapshot(self) -> ShardedArray:
        """The present value, not copied, without placing the parameter."""
        if self._value is not None:
            return self._value
        by_rows = [0, *[None] * self.ndim][: self.ndim]
        return self._value_under(Layout(Mesh(self.comm.size), by_rows))

    def _read(self) -> ShardedArray:
        """The present value, for a kernel."""
        announce(Read(self, self._placed))
        return self._placed

    def _assign(self, value: ShardedArray) -> None:
        """Take a copy of `value` as the new value."""
        self._value = value.redistribute(self._placed.layout)

    def _own_copy(self, array: Any, dtype: DTypeLike | None) -> ShardedArray:
        given = array if isinstance(array, ShardedArray) else replicated(self.comm, array)
        if given.comm.world_ranks != self.comm.world_ranks:
            raise ValueError(
                f"Parameter {self.name!r} is on world ranks {self.comm.world_ranks}, "
                f"but its array is on {given.comm.world_ranks}"
            )
        wanted = given.dtype if dtype is None else as_dtype(dtype)
        announce(Exposure(given))  # a tape does not follow values into a parameter
        local = given._local
        if isinstance(local, Placeholder):
            local = derived_placeholder(local, local.shape, wanted)
        elif local is not None:
            local = local.astype(wanted, copy=given is array)
        copy = ShardedArray._adopt(self.comm, local, given.shape, given.layout, wanted)
        return copy._from_outside()


@dataclass(frozen=True, eq=False)
class Read:
    """An event: a kernel is about to use `value`, the current value of `parameter`."""

    parameter: Parameter
    value: ShardedArray
