"""Gives each rank its own copy of state that the process holds only once."""

import ctypes
import random
import warnings
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from numpy.random import mtrand


class ProcessState(ABC):
    """One piece of process-wide state, swapped whenever another rank starts to run."""

    @abstractmethod
    def capture(self, installed: Any) -> Any:
        """The state as it is now. `installed` is what it was last set to, or None at first.

        Give back `installed` itself if nothing has changed: ranks that then hold the same
        object need no `install` between them.
        """

    @abstractmethod
    def install(self, saved: Any) -> None: ...

    def initial(self, rank: int, callers: Any) -> Any:
        """What a rank starts from. This is called when the rank is about to run."""
        return callers


class Swapper:
    """Keeps each rank's copy of one `ProcessState`."""

    def __init__(self, state: ProcessState) -> None:
        self.state = state
        self._callers = self._installed = state.capture(None)
        self._saved: dict[int | None, Any] = {None: self._callers}
        self._holder: int | None = None

    def switch_to(self, rank: int | None) -> None:
        """None stands for whoever called `run`."""
        state, saved = self.state, self._saved
        current = saved[self._holder] = state.capture(self._installed)
        if rank not in saved:
            assert rank is not None
            saved[rank] = state.initial(rank, self._callers)
        self._installed, self._holder = saved[rank], rank
        if self._installed is not current:
            state.install(self._installed)


class PythonRandom(ProcessState):
    """The generator behind the functions of `random`."""

    def __init__(self) -> None:
        self._generator: Any = random.random.__self__  # type: ignore[attr-defined]
        # Its fields in C. getstate would cost a third as much as a thread switch.
        header, whole = object.__basicsize__, random.Random.__mro__[1].__basicsize__
        self._memory = (ctypes.c_char * (whole - header)).from_address(id(self._generator) + header)

    def capture(self, installed: Any) -> Any:
        raw = self._memory.raw, self._generator.gauss_next
        return installed if installed and installed[0] == raw else (raw, random.getstate())

    def install(self, saved: Any) -> None:
        random.setstate(saved[1])


class WarningFilters(ProcessState):
    """What `warnings.catch_warnings`, and so `pytest.warns`, replaces for the length of a block."""

    _module: Any = warnings  # typeshed leaves out its private names

    def capture(self, installed: Any) -> Any:
        state = (warnings.filters, warnings.showwarning, self._module._showwarnmsg_impl)
        is_same = installed is not None and state[0] is installed[0] and state == installed
        return installed if is_same else state

    def install(self, saved: Any) -> None:
        module = self._module
        module.filters, module.showwarning, module._showwarnmsg_impl = saved
        module._filters_mutated()


class _NumpyGenerator(NamedTuple):
    bits: np.random.BitGenerator
    state: Any
    raw: bytes | None
    """The generator's memory, if that alone shows whether the state has changed."""


class NumpyRandom(ProcessState):
    """The generator behind the functions of `np.random`."""

    def capture(self, installed: _NumpyGenerator | None) -> _NumpyGenerator:
        bits = mtrand.get_bit_generator()
        # get_state costs more than a thread switch, and most ranks draw nothing between calls.
        raw = _raw_state(bits)
        if installed is not None and installed.bits is bits and raw and raw == installed.raw:
            return installed
        state = np.random.get_state(legacy=False)
        # Drawing a cached Gaussian changes the state but not the generator's memory.
        return _NumpyGenerator(bits, state, None if state["has_gauss"] else raw)

    def install(self, saved: _NumpyGenerator) -> None:
        if mtrand.get_bit_generator() is not saved.bits:
            mtrand.set_bit_generator(saved.bits)
        np.random.set_state(saved.state)


def _raw_state(bits: np.random.BitGenerator) -> bytes | None:
    if type(bits) is not np.random.MT19937:
        return None
    return ctypes.string_at(bits.ctypes.state_address, 625 * 4)  # 624 words and a position
