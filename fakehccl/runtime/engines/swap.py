"""Gives ranks that share a process their own copies of what it holds only once.

Under MPI each rank has its own environment, working directory and random generators. Threads share
them, so a test that seeds a generator by rank would draw other numbers than it does on MPI. As only
one rank runs at a time, it is enough to save this state when a rank stops, and to put it back when
the rank resumes. Nothing is patched, so it does not matter how a program reaches the state.

No list of such state could be complete: any package may keep some in a global. This one has what
is common and cheap, and programs that need more get process ranks.

Every piece is captured at every switch between ranks, so each is written to cost far less than
the switch: that is why some read memory or private attributes in place of the public getters.
"""

import ctypes
import os
import random
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.random import mtrand

from fakehccl.runtime.generators import Generator, HasMemory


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
    """Keeps each rank's copies. A piece that is added later lies on top of the earlier ones."""

    def __init__(self, holder: int | None) -> None:
        self._holder = holder
        self._pieces: list[ProcessState] = []
        self._saved: dict[int | None, list[Any]] = {None: [], holder: []}
        """By rank, a copy of each piece."""

    def add(self, state: ProcessState) -> None:
        """The state as it is now is the caller's."""
        callers = state.capture(None)
        self._pieces.append(state)
        self._saved[None].append(callers)
        if self._holder is not None:
            own = state.initial(self._holder, callers)
            self._saved[self._holder].append(own)
            state.install(own)

    def switch_to(self, rank: int | None) -> None:
        """None stands for whoever called `run`."""
        pieces, current = self._pieces, self._saved[self._holder]
        self._holder = rank
        count = index = len(pieces)
        while index:  # from the top down
            index -= 1
            current[index] = pieces[index].capture(current[index])
        if (saved := self._saved.get(rank)) is None:
            saved = self._saved[rank] = []
        for own in saved:
            if own is not current[index]:
                pieces[index].install(own)
            index += 1
        while index < count:  # the rank has not run since these were added
            assert rank is not None
            saved.append(own := pieces[index].initial(rank, self._saved[None][index]))
            if own is not current[index]:
                pieces[index].install(own)
            index += 1


class Environ(ProcessState):
    """`os.environ`, and with it what C libraries and child processes see."""

    def capture(self, installed: dict[bytes, bytes] | None) -> dict[bytes, bytes]:
        current: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
        self._current = installed if installed == current else current.copy()
        return self._current

    def install(self, saved: dict[bytes, bytes]) -> None:
        for name in self._current.keys() - saved.keys():
            del os.environb[name]
        for name, value in saved.items() - self._current.items():
            os.environb[name] = value


class WorkingDirectory(ProcessState):
    def capture(self, installed: str | None) -> str | None:
        try:
            current = os.getcwd()
        except FileNotFoundError:  # the rank has deleted the folder that it is in
            return None
        return installed if installed == current else current

    def install(self, saved: str | None) -> None:
        if saved is not None and os.path.isdir(saved):
            os.chdir(saved)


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


def memory_at(address: int, size: int) -> memoryview:
    """Compare it with `bytes.startswith`, which copies nothing and is quicker than `==`."""
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


class PythonRandom(ProcessState):
    """The generator behind the functions of `random`."""

    def __init__(self) -> None:
        self._generator: Any = random.random.__self__  # type: ignore[attr-defined]
        # Its fields in C: 624 words and a position, and no pointer.
        header, whole = object.__basicsize__, random.Random.__mro__[1].__basicsize__
        self._memory = memory_at(id(self._generator) + header, whole - header)

    def capture(self, installed: Any) -> Any:
        gauss = self._generator.gauss_next
        if (
            installed is not None
            and installed[1] is gauss
            and installed[0].startswith(self._memory)
        ):
            return installed
        return bytes(self._memory), gauss

    def install(self, saved: Any) -> None:
        self._memory[:], self._generator.gauss_next = saved


class _NumpyState(NamedTuple):
    bits: np.random.BitGenerator
    state: Any
    raw: bytes | None
    """The generator's memory, if that is the whole of its state."""


class NumpyRandom(ProcessState):
    """The generator behind the functions of `np.random`."""

    def __init__(self) -> None:
        self._bits = bits = mtrand.get_bit_generator()
        size = 625 * 4 if type(bits) is np.random.MT19937 else 0  # 624 words and a position
        self._memory = memory_at(bits.ctypes.state_address, size)

    def capture(self, installed: _NumpyState | None) -> _NumpyState:
        bits = mtrand.get_bit_generator()
        is_known = bits is self._bits
        if not (
            is_known and installed and installed.raw and installed.raw.startswith(self._memory)
        ):
            state = np.random.get_state(legacy=False)
            # A cached Gaussian is part of the state, but not of the generator's memory.
            raw = bytes(self._memory) if is_known and not state["has_gauss"] else None
            installed = _NumpyState(bits, state, raw)
        self._current = installed
        return installed

    def install(self, saved: _NumpyState) -> None:
        if saved.raw and self._current.raw:
            self._memory[:] = saved.raw
            return
        if mtrand.get_bit_generator() is not saved.bits:
            mtrand.set_bit_generator(saved.bits)
        np.random.set_state(saved.state)


class FrameworkRandom(ProcessState):
    """A framework's global generator."""

    def __init__(self, generator: Generator, seed_of: Callable[[int], int] | None) -> None:
        """Without `seed_of`, ranks start from the caller's state."""
        self._generator, self._seed_of = generator, seed_of
        self._memory = generator.memory() if isinstance(generator, HasMemory) else None

    def capture(self, installed: Any) -> Any:
        if (memory := self._memory) is None:
            return self._generator.get_state()
        return installed if installed and installed.startswith(memory) else bytes(memory)

    def install(self, saved: Any) -> None:
        if self._memory is None:
            self._generator.set_state(saved)
        else:
            self._memory[:] = saved

    def initial(self, rank: int, callers: Any) -> Any:
        if self._seed_of is None:
            return callers
        self._generator.seed(self._seed_of(rank))
        return self.capture(None)


OF_A_THREAD = (Environ, WorkingDirectory, WarningFilters, PythonRandom, NumpyRandom)
"""Greenlets share these, as swapping them would cost more than a switch."""
