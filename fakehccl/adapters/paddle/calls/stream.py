"""The calls of one group, which finish in the order in which they were made, as on a device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from collectives import CollectiveError, Communicator, Placeholder, Work
from collectives._calls.arrays import Array
from collectives.call import POINT_TO_POINT
from fakehccl.adapters.paddle import errors

__tracebackhide__ = True


class Task:
    """What Paddle's calls return."""

    def __init__(
        self, stream: Stream, sources: Sequence[Array], targets: Sequence[Array], *, is_sync: bool
    ) -> None:
        self.sources, self.targets = sources, targets
        self.work: Work[Any] | None = None
        self.stage: Array | None = None
        """Takes a result that is then cut into several tensors."""
        self._stream, self._is_sync = stream, is_sync

    def wait(self, timeout: object = None) -> bool:
        self._stream.finish(self)
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return (self.work is None or self.work.done()) and self.wait()

    def is_sync(self) -> bool:
        return self._is_sync

    def complete(self) -> None:
        if self.work is not None:
            self.work.wait()
        self.deliver()
        self.sources, self.targets, self.work, self.stage = (), (), None, None

    def deliver(self) -> None:
        if self.stage is not None:
            ends = np.cumsum([target.size for target in self.targets])
            for target, part in zip(self.targets, np.split(self.stage, ends[:-1]), strict=True):
                target[...] = part

    def conflicts_with(self, later: Task) -> bool:
        def overlap(these: Sequence[Array], those: Sequence[Array]) -> Iterator[bool]:
            return (np.may_share_memory(this, that) for this in these for that in those)

        return any(overlap(self.targets, [*later.sources, *later.targets])) or any(
            overlap(self.sources, later.targets)
        )


class Stream:
    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self._collectives: dict[Task, None] = {}
        self._messages: dict[Task, None] = {}
        self._batch: list[Task] | None = None

    def post(
        self,
        kind: str,
        sources: Sequence[Array],
        targets: Sequence[Array],
        is_sync: bool,
        **options: Any,
    ) -> Task:
        """Make the call from the elements of `sources` into those of `targets`."""
        task = Task(self, sources, targets, is_sync=is_sync)
        is_blocking = is_sync and self._batch is None
        pending = self._messages if kind in POINT_TO_POINT else self._collectives
        for earlier in reversed([*self._collectives]):
            if (is_blocking and pending is self._collectives) or earlier.conflicts_with(task):
                self.finish(earlier)
                break
        if len(targets) > 1:
            task.stage = np.empty(sum(target.size for target in targets), targets[0].dtype)
        if targets:
            options["out"] = targets[0] if task.stage is None else task.stage
        if sources:
            is_lent = len(sources) == 1 and (is_blocking or not task.conflicts_with(task))
            options["x"] = sources[0] if is_lent else np.concatenate(sources)
        elif targets and kind != "recv":
            parts = self.comm.size if kind == "scatter" else 1
            options["x"] = Placeholder((parts * targets[0].size,), targets[0].dtype)
        with errors.remembered():
            if is_blocking:
                getattr(self.comm, kind)(**options)
                task.complete()
                return task
            task.work = getattr(self.comm, f"i{kind}")(**options)
        task.deliver()  # the poison
        pending[task] = None
        if self._batch is not None:
            self._batch.append(task)
        return task

    def begin_batch(self) -> None:
        self._batch = []

    def end_batch(self) -> None:
        batch, self._batch = self._batch or [], None
        for task in batch:
            if task.is_sync():
                self.finish(task)

    def finish(self, task: Task) -> None:
        if task.is_sync() and self._batch is not None and task in self._batch:
            return  # nothing in a batch starts before its end
        try:
            with errors.remembered():
                self._messages.pop(task, None)
                while task in self._collectives:
                    earliest = next(iter(self._collectives))
                    del self._collectives[earliest]
                    earliest.complete()
                task.complete()
        except CollectiveError:
            self._collectives.clear()  # the group is broken, and must not say so again
            self._messages.clear()
            raise

    def finish_all(self) -> None:
        for task in [*self._collectives, *self._messages]:
            self.finish(task)
