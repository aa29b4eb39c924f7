"""Maps the user's arrays onto the flat buffers that a backend moves, and back."""

from itertools import islice
from typing import Any

import numpy as np

from collectives._calls.arrays import Array, as_target, clear_padding, raw_bits
from collectives._calls.hooks import Event
from collectives._checks.refusals import overlap_error
from collectives._diagnostics.format import format_table
from collectives.call import Call
from collectives.errors import BufferModifiedError, PlaceholderError
from collectives.placeholder import RUN_ALL_RANKS, Placeholder, result_placeholder

__tracebackhide__ = True

_NO_INPUT = frozenset({"recv", "barrier"})
_FROM_ROOT = frozenset({"broadcast", "scatter"})
_TO_ROOT = frozenset({"reduce", "gather"})
_IN_PLACE = frozenset({"all_reduce", "broadcast"})
_MOST_COMPARED = 64  # an overlap with an earlier call is still found when that is waited for


class Transfer:
    """The buffers of one call on one rank. It lends the user's memory wherever its order allows.

    Making one checks `out` and touches nothing; `load` then sets `data` and `buffer` for the
    backend, and `unload` gives the result.
    """

    __slots__ = ("buffer", "call", "data", "gets", "gives", "out", "rank", "result", "target", "x")

    def __init__(self, call: Call, rank: int, x: Any, out: object) -> None:
        """For `recv`, `x` is that of the same `sendrecv`, or None."""
        kind, is_root = call.kind, call.root == rank
        self.call = call
        self.rank = rank
        self.gives = kind not in _NO_INPUT and (is_root or kind not in _FROM_ROOT)
        self.gets = call.result_shape is not None and (is_root or kind not in _TO_ROOT)
        self.x = x
        self.out = out
        self.target: Any = None
        self.result: Array | None = None
        self.data: Array | None = None
        self.buffer: Array | None = None
        if out is not None and self.gets:
            self.target = as_target(out, call.result_shape, call.dtype)
        self._check()

    def _check(self) -> None:
        if self.gives and type(self.x) is Placeholder:
            self.x._refuse()
        if type(self.target) is Placeholder:
            raise TypeError("out is a Placeholder, which cannot be written; pass an array")

    def load(self) -> None:
        if self.gives:
            self.data = self._packed(self.x).ravel()
        if self.gets and (self.target is None or not self._lend_target()):
            self._allocate()

    def tamper(self, event: Event) -> None:
        """Apply an injected fault to what is sent, if anything is."""
        if event.tamper is not None and self.data is not None and self.data.size:
            self.data = self.data.copy()
            event.tamper(self.data)
            event.tamper = None

    def check_unchanged(self) -> None:
        """Lent memory cannot be checked: the backend writes to it."""

    def refuse_overlap(self, pending: dict["Transfer", None]) -> None:
        call = self.call
        for other in list(islice(reversed(pending), _MOST_COMPARED)):
            if np.shares_memory(other.target, self.target):
                rows = [(f"pending {other.call}", other.call.site), (str(call), call.site)]
                raise overlap_error(call.world_ranks[self.rank], rows, "the outs of two calls")

    def take_back(self) -> None:
        """The call has been waited for."""

    def unload(self, event: Event | None) -> Any:
        buffer, result, target = self.buffer, self.result, self.target
        if buffer is None:
            return None
        if event is not None and event.tamper is not None and buffer.size:
            event.tamper(buffer)
            event.tamper = None
        if buffer.itemsize > 8:
            clear_padding(buffer)
        if result is None:  # the backend wrote straight into out
            return self.out
        if self.call.axis or self.call.concat_axis:
            if target is None:
                target = result = np.empty_like(result)
            self._unpack(buffer, self._packed(target))
        elif target is not None:
            target[...] = result
        return result if self.out is None else self.out

    def _allocate(self) -> None:
        assert self.call.result_shape is not None
        self.result = np.empty(self.call.result_shape, self.call.dtype)
        self.buffer = self.result.ravel()

    def _lend_target(self) -> bool:
        call, target, data = self.call, self.target, self.data
        if (
            call.axis
            or call.concat_axis
            or not (target.flags.c_contiguous and target.dtype.isnative)
        ):
            return False
        sent = self.x if call.kind == "recv" else data
        if type(sent) is not np.ndarray or not np.may_share_memory(target, sent):
            self.buffer = target.ravel()
        elif call.kind in _IN_PLACE and (
            target is self.x or target.ctypes.data == sent.ctypes.data
        ):
            self.buffer = data
        return self.buffer is not None

    def _packed(self, array: Array) -> Array:
        """A view whose C order has the ranks' parts one after another."""
        return np.moveaxis(array, self.call.axis, 0) if self.call.axis else array

    def _unpack(self, buffer: Array, packed: Array) -> None:
        call = self.call
        if call.kind != "all_to_all" or call.axis == call.concat_axis:
            packed[...] = buffer.reshape(packed.shape)
            return
        size = len(call.world_ranks)
        dim = call.concat_axis + (call.concat_axis < call.axis)
        lengths = call.recv_sizes or (packed.shape[dim] // size,) * size
        places = np.split(packed, np.cumsum(lengths[:-1], dtype=np.intp), axis=dim)
        for place, part in zip(places, cut(buffer, call.recv_counts), strict=True):
            place[...] = part.reshape(place.shape)


class DryTransfer(Transfer):
    """A call whose peers are absent: nothing moves, and the result is a Placeholder."""

    __slots__ = ()

    def _check(self) -> None:
        if isinstance(self.target, np.ndarray):
            raise PlaceholderError(
                f"{self.call} has no values to write to out; leave out= away to get a "
                f"Placeholder.\n{RUN_ALL_RANKS}"
            )

    def load(self) -> None:
        pass

    def unload(self, event: Event | None) -> Any:
        if not self.gets:
            return None
        return result_placeholder(self.call) if self.out is None else self.out


def cut(flat: Array, counts: tuple[int, ...]) -> list[Array]:
    """Views of consecutive parts of a flat array."""
    parts, start = [], 0
    for count in counts:
        parts.append(flat[start : start + count])
        start += count
    return parts


class GuardedTransfer(Transfer):
    """Gives the backend copies, so that the user's arrays can be compared with what they were."""

    __slots__ = ("_expected", "_lent")

    def lend(self, lent: dict[Transfer, None]) -> None:
        lent[self] = None
        self._lent: dict[Transfer, None] | None = lent

    def take_back(self) -> None:
        if self._lent is not None:
            self._lent.pop(self, None)

    def load(self) -> None:
        self._lent = None
        x, target = self.x, self.target
        self._expected: list[tuple[str, Array, Array]] = []
        if self.gives:
            packed = self._packed(x)
            copy = packed.copy()
            self.data = copy.ravel()
            self._expected.append(("x", packed, copy))
        if self.gets:
            self._allocate()
        if target is None or (target is x and self.gives):
            return
        if type(x) is np.ndarray and np.shares_memory(target, x):
            self._expected.append(("out", target, target.copy()))
        else:
            poison = _poison(target.dtype)
            raw_bits(target)[...] = raw_bits(poison)
            self._expected.append(("out", target, poison))

    def check_unchanged(self) -> None:
        for name, array, expected in self._expected:
            if not (raw_bits(array) == raw_bits(expected)).all():
                table = format_table(
                    {(str(self.call), self.call.site): [self.call.world_ranks[self.rank]]}
                )
                raise BufferModifiedError(
                    f"the {'input' if name == 'x' else 'out'} of a non-blocking call changed "
                    f"before wait()\n{table}\nThe call may use {name} until wait() returns. "
                    "Wait first, or give it a copy."
                )


def _poison(dtype: np.dtype[Any]) -> Array:
    """NaN for floats; for integers, a value far from those that programs use."""
    byte = 0xA5 if dtype.kind in "biu" else 0xFF
    return np.full(dtype.itemsize, byte, np.uint8).view(dtype).reshape(())
