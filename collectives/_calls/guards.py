"""Watches the arrays of a non-blocking call, which the program must not use until `wait()`.

The backend gets copies, so that the user's arrays can be compared with what they were.
"""

from __future__ import annotations

from itertools import islice
from typing import Any

import numpy as np

from collectives._calls.arrays import Array, raw_bits
from collectives._calls.buffers import Step
from collectives._calls.parts import is_reordered
from collectives._checks.refusals import early_read_error, overlap_error
from collectives._diagnostics.format import format_table
from collectives.errors import BufferModifiedError

__tracebackhide__ = True

_MOST_COMPARED = 64  # a write to an earlier call's `out` is still found when that is waited for

Pending = dict["BufferGuard", None]
"""A handle's non-blocking calls that have an `out`, until they are waited for."""


class BufferGuard:
    """The guard of one step. Its `step` replaces the one that it was given."""

    __slots__ = ("_expected", "_pending", "_rank", "_x", "step", "target")

    def __init__(self, step: Step, rank: int, x: Any, has_out: bool, pending: Pending) -> None:
        call, data, buffer, target, result = step
        self._rank, self._x, self._pending = rank, x, pending
        self._expected: list[tuple[str, Array, Array]] = []
        if data is not None:
            if x.flags.c_contiguous and not is_reordered(call):  # else `data` is a copy already
                data = data.copy()
            before = x.copy() if is_reordered(call) else data.reshape(x.shape)
            self._expected.append(("x", x, before))
        self.step: Step = call, data, buffer, target, result
        self.target = target if has_out else None

    def start(self) -> None:
        """The call has been accepted: fill `out` with poison, unless it holds the input."""
        x, target = self._x, self.target
        if target is None:
            return
        self._pending[self] = None
        if target is x and self._expected:
            return
        if type(x) is np.ndarray and np.shares_memory(target, x):
            self._expected.append(("out", target, target.copy()))
        else:
            poison = _poison(target.dtype)
            raw_bits(target)[...] = raw_bits(poison)
            self._expected.append(("out", target, poison))

    def check_unchanged(self) -> None:
        call = self.step[0]
        for name, array, expected in self._expected:
            if not (raw_bits(array) == raw_bits(expected)).all():
                table = format_table({(str(call), call.site): [call.world_ranks[self._rank]]})
                raise BufferModifiedError(
                    f"the {'input' if name == 'x' else 'out'} of a non-blocking call changed "
                    f"before wait()\n{table}\nThe call may use {name} until wait() returns. "
                    "Wait first, or give it a copy."
                )

    def stop(self) -> None:
        """The call has been waited for."""
        self._pending.pop(self, None)


def refuse_overlap(step: Step, x: object, rank: int, pending: Pending) -> None:
    """Raise if a step would read or write the `out` of a pending call."""
    call, data, buffer, target, _ = step
    written = buffer if target is None else target
    for guard in list(islice(reversed(pending), _MOST_COMPARED)):
        is_written = written is not None and np.shares_memory(guard.target, written)
        if is_written or (data is not None and np.shares_memory(guard.target, x)):
            other = guard.step[0]
            rows = [(f"pending {other}", other.site), (str(call), call.site)]
            if is_written:
                raise overlap_error(call.world_ranks[rank], rows, "the outs of two calls")
            raise early_read_error(call.world_ranks[rank], rows)


def _poison(dtype: np.dtype[Any]) -> Array:
    """NaN for floats; for integers, a value far from those that programs use."""
    byte = 0xA5 if dtype.kind in "biu" else 0xFF
    return np.full(dtype.itemsize, byte, np.uint8).view(dtype).reshape(())
