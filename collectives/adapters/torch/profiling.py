"""The event that torch's backends give the profiler for each call, such as "gloo:all_reduce"."""

import _thread
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from collectives.adapters.torch import private

__tracebackhide__ = True

_own = threading.local()


@contextmanager
def profiled(backend: str, kind: str, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """The parts of a coalesced call have no events of their own."""
    if not private.is_profiling() or getattr(_own, "is_open", False):
        yield
        return
    ended: torch.futures.Future[None] = torch.futures.Future()
    recorded = private.begin_profiler_event(f"{backend}:{kind}", tensors, ended)
    _own.is_open = True
    try:
        yield
    finally:
        _own.is_open = False
        # The profiler takes an event for asynchronous, as a backend's are, if another thread ends
        # it. `threading` must not list that thread, or the rank would seem to have several.
        _thread.start_new_thread(ended.set_result, (None,))
        recorded.wait()
