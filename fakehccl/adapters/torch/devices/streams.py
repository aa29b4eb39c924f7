"""Streams and events. The CPU has done each operator when it returns, so none ever waits."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch

from fakehccl.adapters.torch.devices.pretence import pretence

__tracebackhide__ = True

_thread = threading.local()
_default_streams: dict[torch.device, Stream] = {}


class Stream(torch.Stream):
    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return super().__new__(cls, "cpu")

    def __init__(self, device: object = None, priority: int = 0, **kwargs: Any) -> None:
        pretence.use(None)
        self._device, self.priority = pretence.device(pretence.index_of(device)), priority
        self._outer: list[Stream] = []

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._device

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def wait_event(self, event: Any) -> None:
        pass

    def wait_stream(self, stream: Any) -> None:
        pass

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record(self)
        return event

    def __enter__(self) -> Self:
        self._outer.append(current_stream())
        set_stream(self)
        return self

    def __exit__(self, *details: object) -> None:
        set_stream(self._outer.pop())

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other

    def __hash__(self) -> int:
        return id(self)


class Event(torch.Event):
    """Its times are those of the CPU."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return super().__new__(cls, "cpu")

    def __init__(self, enable_timing: bool = False, *args: Any, **kwargs: Any) -> None:
        self._has_timing = enable_timing
        self._time: float | None = None

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end_event: Any) -> float:
        if not (self._has_timing and end_event._has_timing):
            raise ValueError("both events must be made with enable_timing=True")
        if self._time is None or end_event._time is None:
            raise ValueError("both events must be recorded before their time is read")
        return float(1000 * (end_event._time - self._time))

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def wait(self, stream: Any = None) -> None:
        pass


def default_stream(device: object = None) -> Stream:
    named = pretence.device(pretence.index_of(device))
    return _default_streams.get(named) or _default_streams.setdefault(named, Stream(named))


def current_stream(device: object = None) -> Stream:
    default = default_stream(device)
    current: Stream = vars(_thread).get(str(default.device), default)
    return current


def set_stream(stream: Stream) -> None:
    vars(_thread)[str(stream.device)] = stream


@contextmanager
def using_stream(stream: Stream | None) -> Iterator[None]:
    with stream or current_stream():
        yield
