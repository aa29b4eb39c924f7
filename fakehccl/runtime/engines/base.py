"""What the scheduler and the world need of an engine."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from types import FrameType

from collectives._diagnostics.callsite import site_of
from collectives._diagnostics.deadlock import Elsewhere

__tracebackhide__ = True


class Stopped(BaseException):
    """Unwinds a rank of an interrupted run. `except Exception` does not hold it up."""


class Interrupt(BaseException):
    """Ends the whole run at once, as `KeyboardInterrupt` does, wherever it is raised."""


class Engine(ABC):
    """Gives each task a stack, and switches between them. Task r is the first of rank r."""

    is_stopping = False

    @abstractmethod
    def run(self, body: Callable[[int], None], advance: Callable[[], int | None]) -> None:
        """Run `body(task)` for each task that `advance()` names, until that gives None."""

    @abstractmethod
    def suspend(self, task: int) -> None:
        """Called by the running task; returns when it is chosen again."""

    @abstractmethod
    def is_on_stack_of(self, task: int) -> bool: ...

    @abstractmethod
    def locate(self, ranks: set[int], running: int | None) -> dict[int, Elsewhere]:
        """Where those of these ranks are that have started. None of them waits in a call."""

    @abstractmethod
    def unwind(self, running: int | None, switch_to: Callable[[int], None]) -> None:
        """Interrupt each rank that has started, and let it end. Set `is_stopping` first."""

    def has_absent_tasks(self) -> bool:
        """Whether a task is blocked outside any call, and so may come back by itself."""
        return False

    def wait_for_absent_tasks(self) -> bool:
        """No task is ready. Wait until one is; False if none will be."""
        return False


def describe_frames(
    frames: dict[int, FrameType], ranks: set[int], running: int | None
) -> dict[int, Elsewhere]:
    """`Engine.locate`, for an engine that has the ranks' innermost frames."""
    return {
        rank: Elsewhere("running" if rank == running else "ready to run", site_of(frames[rank]))
        for rank in ranks & frames.keys()
    }


class InlineEngine(Engine):
    """For a world of one rank, which is whoever calls: there is nobody to switch to."""

    def run(self, body: Callable[[int], None], advance: Callable[[], int | None]) -> None:
        self._advance = advance
        advance()

    def suspend(self, task: int) -> None:
        self._advance()

    def is_on_stack_of(self, task: int) -> bool:
        return True

    def locate(self, ranks: set[int], running: int | None) -> dict[int, Elsewhere]:
        return {}

    def unwind(self, running: int | None, switch_to: Callable[[int], None]) -> None:
        """The caller unwinds itself."""
