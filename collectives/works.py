"""The `Work` that an i-form gives to the user."""

from collections.abc import Sequence
from typing import Any

from collectives.backend import Work
from collectives.errors import BufferModifiedError
from collectives.transfer import Transfer
from collectives.watchers import Event

__tracebackhide__ = True


class PendingCall(Work[Any]):
    """Waits for the backend's works, then gives the result of the last transfer."""

    __slots__ = ("_error", "_event", "_result", "_transfers", "_works")

    def __init__(
        self, works: Sequence[Work[Any]], transfers: Sequence[Transfer], event: Event | None
    ) -> None:
        self._works = works
        self._transfers = transfers
        self._event = event
        self._result: Any = None
        self._error: BufferModifiedError | None = None

    def done(self) -> bool:
        return all(work.done() for work in self._works)

    def wait(self) -> Any:
        if self._error is not None:
            raise self._error
        if self._transfers:
            try:
                self._finish()
            except BaseException as error:
                if isinstance(error, BufferModifiedError):
                    self._error = error  # the buffers may since have been put back
                if self._event is not None:
                    self._event.end(failed=True)
                raise
        return self._result

    def _finish(self) -> None:
        for work in self._works:
            work.wait()
        for transfer in self._transfers:
            transfer.check_unchanged()
        self._result = self._transfers[-1].unload(self._event)
        if self._event is not None:
            self._event.end()
        self._works = self._transfers = ()
