"""`torch.multiprocessing.spawn` with emulated ranks in place of processes."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch.multiprocessing.spawn import ProcessContext

from collectives.adapters.torch.private import Name
from collectives.errors import UnsupportedError

if TYPE_CHECKING:
    from fakehccl.launcher.launch import Launch

__tracebackhide__ = True

_SHARED_MODULES = ("multiprocessing.", "torch.multiprocessing.", "ctypes")


@contextmanager
def spawning_ranks(launch: Launch) -> Iterator[None]:
    def start_processes(
        fn: Callable[..., object],
        args: tuple[Any, ...] = (),
        nprocs: int = 1,
        join: bool = True,
        daemon: bool = False,
        start_method: str = "spawn",
    ) -> ProcessContext | None:
        try:
            parcel = _Parcel((fn, args))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            if start_method != "fork":  # torch would fail in the same way
                raise
            raise UnsupportedError(
                "emulated ranks start as spawned processes do, even with start_method='fork' "
                f"({error}); pass a module-level function, and arguments that can be pickled"
            ) from None

        def body(rank: int) -> None:
            own_fn, own_args = parcel.open()
            own_fn(rank, *own_args)

        launch.start_ranks(nprocs, body)
        return None if join else ProcessContext([], [])  # type: ignore[no-untyped-call]

    with (
        Name("torch.multiprocessing", "start_processes").replaced(start_processes),
        Name("torch.multiprocessing.spawn", "start_processes").replaced(start_processes),
    ):
        yield


class _Parcel(pickle.Pickler):
    """Gives each rank what a child would get: copies, but the same queues and tensor memory."""

    def __init__(self, contents: object) -> None:
        self._file = io.BytesIO()
        self._shared: list[object] = []
        super().__init__(self._file)
        self.dump(contents)

    def persistent_id(self, value: Any) -> int | None:
        if torch.is_storage(value) or type(value).__module__.startswith(_SHARED_MODULES):
            self._shared.append(value)
            return len(self._shared) - 1
        return None

    def open(self) -> Any:
        """Functions and classes are looked up in the running rank's own modules."""
        shared = self._shared

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, index: int) -> object:
                return shared[index]

        return Unpickler(io.BytesIO(self._file.getvalue())).load()
