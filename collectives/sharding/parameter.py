"""A named array that takes its layout from the first kernel that consumes it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from collectives._calls.dtypes import as_dtype
from collectives.communicator import Communicator
from collectives.placeholder import Placeholder, derived_placeholder
from collectives.sharding.array import ShardedArray, checked_shape, replicated
from collectives.sharding.errors import as_shape
from collectives.sharding.events import announce
from collectives.sharding.initializers import check_draw, draw_box
from collectives.sharding.layouts.dist_attr import TensorDistAttr, read_dist_attr
from collectives.sharding.layouts.layout import Layout


class Parameter:
    """A trainable array. The first kernel that consumes it fixes its layout.

    Give it either `array` or `init` and `shape`:

    - `init` is "zeros", "ones", "uniform" or "normal". The parameter is lazy: a rank only ever
      makes its own slice. The values follow from `seed` and `name`, and not from the layout.
    - `array` is a whole array, of which each rank keeps a slice of its own copy, or a ShardedArray.

    `dtype` is by default the array's, or else float32. Names may repeat.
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
    ) -> None:
        if not isinstance(comm, Communicator) or not isinstance(name, str):
            kinds = f"{type(comm).__name__} and {type(name).__name__}"
            raise TypeError(f"a Parameter starts with a Communicator and a name, not {kinds}")
        if (array is None) == (init is None) or (array is None and shape is None):
            raise TypeError(f"Parameter {name!r} needs either an array, or init= and shape=")
        self.comm, self.name = comm, name
        self._is_placed = False
        self._from_full_array = init is None and not isinstance(array, ShardedArray)
        # None while the parameter is lazy. A whole array waits here as a replicated one.
        self._value: ShardedArray | None = None
        if init is not None and shape is not None:
            self.shape = as_shape(shape)
            self.dtype = check_draw(init, seed, "float32" if dtype is None else dtype)
            self._draw = partial(draw_box, init, self.shape, seed=seed, dtype=self.dtype, name=name)
        else:
            self._value = self._own_copy(array, dtype)
            self.shape, self.dtype = self._value.shape, self._value.dtype
            if shape is not None and as_shape(shape) != self.shape:
                raise ValueError(
                    f"{name!r} was given shape={shape}, but its array has {self.shape}"
                )
        self.dist_attr = read_dist_attr(None, len(self.shape))

    @property
    def ndim(self) -> int:
        """The number of dims."""
        return len(self.shape)

    @property
    def layout(self) -> Layout | None:
        """How the parameter is cut, or None until it is placed."""
        return self._placed.layout if self._is_placed else None

    @property
    def local(self) -> Any:
        """This rank's shard, as of a ShardedArray, or None until the parameter is placed.

        An update puts a new array here, so one that was read earlier keeps the old values.
        """
        return self._placed.local if self._is_placed else None

    @local.setter
    def local(self, value: ArrayLike | Placeholder | None) -> None:
        old = self._placed
        self._value = ShardedArray.from_local(
            self.comm, value, old.shape, old.layout, dtype=old.dtype
        )

    def to_global(self, check: bool = True) -> Any:
        """Return the whole array, on every rank of `comm`. This does not place the parameter."""
        if self._value is None:
            return self._draw(tuple(slice(0, length) for length in self.shape))
        return self._value.to_global(check)

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(f"Parameter {self.name!r} is not a numpy array; use .local or .to_global()")

    def __repr__(self) -> str:
        return (
            f"Parameter({self.name!r}, {self.dtype}{list(self.shape)}, {self.layout or 'unplaced'})"
        )

    # What follows is for the rest of the library.

    @property
    def _placed(self) -> ShardedArray:
        if self._value is None or not self._is_placed:
            raise ValueError(f"Parameter {self.name!r} has no shards until a kernel consumes it")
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
        if self._value is not None:
            local = self._value._shard_under(layout)
        else:
            box = layout.box(self.shape, self.comm.rank)
            local = None if box is None else self._draw(box)
        self._value = ShardedArray._adopt(self.comm, local, self.shape, layout, self.dtype)
        self._is_placed = True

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
        local = given.local
        if isinstance(local, Placeholder):
            local = derived_placeholder(local, local.shape, wanted)
        elif local is not None:
            local = local.astype(wanted, copy=given is array)
        return ShardedArray._adopt(self.comm, local, given.shape, given.layout, wanted)


@dataclass(frozen=True, eq=False)
class Read:
    """A kernel is about to consume `value`, which `parameter` now has."""

    parameter: Parameter
    value: ShardedArray
