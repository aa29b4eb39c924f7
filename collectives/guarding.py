"""Catches programs that touch the buffers of an i-form before `wait()`."""

from typing import Any

import numpy as np

from collectives.arrays import Array, raw_bits
from collectives.errors import BufferModifiedError
from collectives.transfer import Transfer
from collectives.wording import format_table

__tracebackhide__ = True


class GuardedTransfer(Transfer):
    """Gives the backend copies, so that the user's arrays can be compared with what they were."""

    __slots__ = ("_expected",)

    def load(self) -> None:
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
                    f"the {'input' if name == 'x' else 'out'} of an i-form changed before wait()\n"
                    f"{table}\nThe call may use {name} until wait() returns. "
                    "Wait first, or give it a copy."
                )


def _poison(dtype: np.dtype[Any]) -> Array:
    """NaN for floats; for integers, a value far from those that programs use."""
    byte = 0xA5 if dtype.kind in "biu" else 0xFF
    return np.full(dtype.itemsize, byte, np.uint8).view(dtype).reshape(())
