"""Pipeline parallelism: consecutive blocks of ranks run consecutive parts of a model."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from collectives import kernels
from collectives._calls.arguments import as_integer
from collectives._calls.arrays import as_array
from collectives._calls.dtypes import as_dtype
from collectives.backend import Work
from collectives.communicator import Communicator
from collectives.kernels.computation import is_floating
from collectives.kernels.shards import Spec, laid_out
from collectives.placeholder import Placeholder
from collectives.sharding.array import ShardedArray, checked_shape, replicated
from collectives.sharding.errors import LayoutError
from collectives.sharding.initializers import initialize
from collectives.sharding.layouts.boxes import box_shape
from collectives.sharding.layouts.layout import Layout, check_layout
from collectives.sharding.shards import Local, view
from collectives.training.gradients import PendingGradient
from collectives.training.schedules import SCHEDULES, Task
from collectives.training.tape import Gradients, Source, Tape, resolve_all, seed_for


@dataclass(frozen=True)
class Boundary:
    """The activation of one micro-batch, as it passes from one stage to the next.

    It is declared, as on hardware, so that a stage can run or dry-run with no word from the
    sender. None in `shape` stands for the micro-batch's rows. `layout` counts ranks within a
    stage. Give the one in which the sender computes it, and nothing moves before the crossing.
    """

    shape: Sequence[int | None]
    layout: Layout
    dtype: DTypeLike = "float32"

    def __post_init__(self) -> None:
        check_layout(self.layout)
        if self.layout.partial:
            raise LayoutError(f"a boundary cannot have a pending sum, but it is {self.layout}")
        if not is_floating(as_dtype(self.dtype)):
            raise TypeError(
                f"a gradient crosses a boundary too, so it is floating, not {self.dtype}"
            )

    def _spec(self, comm: Communicator, rows: int) -> Spec:
        shape = [rows if length is None else length for length in self.shape]
        return Spec(checked_shape(comm, shape, self.layout), self.layout, as_dtype(self.dtype))


class Pipeline:
    """Cuts `comm` into equal stages, one more than there are `boundaries`. Every rank calls this.

    `stage` is this rank's stage, and `comm` that stage's communicator: make the stage's
    parameters on it. Each rank talks to the ranks in its place in the neighbouring stages.
    `schedule` is "gpipe" or "1f1b". They give the same bits, and 1F1B holds fewer activations.
    """

    stage: int
    comm: Communicator

    def __init__(
        self,
        comm: Communicator,
        boundaries: Iterable[Boundary],
        *,
        micro_batches: int,
        schedule: str = "1f1b",
    ) -> None:
        self._boundaries = _checked_boundaries(boundaries)
        stages = len(self._boundaries) + 1
        if comm.size % stages:
            raise ValueError(f"{comm.size} ranks cannot be cut into {stages} equal stages")
        if (micro_batches := as_integer(micro_batches, "micro_batches")) < 1:
            raise ValueError(f"micro_batches must be at least 1, not {micro_batches}")
        if schedule not in SCHEDULES:
            raise ValueError(f"schedule must be one of {tuple(SCHEDULES)}, not {schedule!r}")
        width = comm.size // stages
        self.stage, place = divmod(comm.rank, width)
        self._count = micro_batches
        self._tasks = SCHEDULES[schedule](self.stage, stages, micro_batches)
        self.comm = comm.group(range(self.stage * width, (self.stage + 1) * width))
        # A rank here is a stage. Messages on it cannot match the user's.
        self._line = comm.group(range(place, comm.size, width))

    def gradients(
        self,
        forward: Callable[[ShardedArray], ShardedArray],
        loss: Callable[[ShardedArray, ShardedArray], ShardedArray],
        inputs: ArrayLike | Placeholder,
        labels: ArrayLike | Placeholder,
    ) -> tuple[ShardedArray | None, Gradients]:
        """Run one batch forward and backward. Return its loss, and this stage's gradients.

        `forward(x)` is this stage's part of the model. On the last stage, `loss(output, labels)`
        gives a micro-batch's scalar loss. The batch's is the mean of those, and None elsewhere.
        Every rank passes the whole batch, or a Placeholder for what its stage does not read.
        """
        batch = _Batch(self, as_array(inputs, "inputs"), as_array(labels, "labels"))
        for task, index in self._tasks:
            if task == "forward":
                batch.forward(index, forward, loss)
            else:
                batch.backward(index)
        return batch.finish()


class _Batch:
    """One stage's state while a batch is under way."""

    def __init__(self, pipeline: Pipeline, inputs: Local, labels: Local) -> None:
        self._comm, self._line, self._stage = pipeline.comm, pipeline._line, pipeline.stage
        self._inputs, self._labels, self._count = inputs, labels, pipeline._count
        self._rows = _micro_batch_rows(inputs.shape, labels.shape, self._count)
        specs = [None, *(each._spec(self._comm, self._rows) for each in pipeline._boundaries), None]
        self._incoming, self._outgoing = specs[self._stage : self._stage + 2]
        self._under_way: dict[int, tuple[Tape, ShardedArray, ShardedArray]] = {}
        # Each is waited on once it cannot hold this stage up for long, which frees its buffer.
        self._sends: dict[Task, Work[Any]] = {}
        self._losses: list[ShardedArray] = []
        self._pending: dict[Source, PendingGradient] = {}

    def forward(self, index: int, forward: Callable[..., Any], loss: Callable[..., Any]) -> None:
        if self._incoming is None:
            x = self._micro_batch(self._inputs, index)
        else:
            x = self._receive(self._incoming, self._stage - 1)
        with Tape() as tape:
            output = forward(x)
            if self._outgoing is None:
                output = loss(output, self._micro_batch(self._labels, index))
        self._check(output)
        if self._outgoing is None:
            self._losses.append(output)
        else:
            self._send(("forward", index), laid_out(output, self._outgoing.layout), self._stage + 1)
        self._under_way[index] = tape, x, output

    def backward(self, index: int) -> None:
        tape, x, output = self._under_way.pop(index)
        if self._outgoing is None:
            seed = seed_for(output, 1 / self._count)
        else:
            seed = self._receive(self._outgoing, self._stage + 1)
            self._end_send(("forward", index))
        sources = tape._parameters() + ([] if self._incoming is None else [x])
        pending = tape._backward(output, seed, sources)
        if self._incoming is not None:
            if x in pending:
                grad = pending.pop(x).dense(x.layout)
            else:
                grad = initialize(self._comm, "zeros", x.shape, x.layout, dtype=x.dtype)
            self._end_send(("backward", index - 1))
            self._send(("backward", index), grad, self._stage - 1)
        for source, term in pending.items():
            self._pending[source] = (
                self._pending[source] + term if source in self._pending else term
            )

    def finish(self) -> tuple[ShardedArray | None, Gradients]:
        self._end_send(("backward", self._count - 1))
        gradients = resolve_all(self._pending)
        if not self._losses:
            return None, gradients
        return kernels.mul(reduce(kernels.add, self._losses), 1 / self._count), gradients

    def _micro_batch(self, whole: Local, index: int) -> ShardedArray:
        rows = slice(index * self._rows, (index + 1) * self._rows)
        return replicated(self._comm, view(whole, (rows, *(slice(0, n) for n in whole.shape[1:]))))

    def _send(self, task: Task, x: ShardedArray, stage: int) -> None:
        # Not a blocking send: under 1F1B, two neighbours send to each other at the same time.
        if x.local is not None:
            self._sends[task] = self._line.isend(x.local, stage)

    def _end_send(self, task: Task) -> None:
        if task in self._sends:
            self._sends.pop(task).wait()

    def _receive(self, spec: Spec, stage: int) -> ShardedArray:
        local = None
        if (box := spec.layout.box(spec.shape, self._comm.rank)) is not None:
            local = self._line.recv(stage, like=Placeholder(box_shape(box), spec.dtype))
        return ShardedArray._adopt(self._comm, local, spec.shape, spec.layout, spec.dtype)

    def _check(self, output: object) -> None:
        spec = self._outgoing
        who = "the loss" if spec is None else f"stage {self._stage}"
        if not isinstance(output, ShardedArray):
            raise TypeError(f"{who} must return a ShardedArray, not {type(output).__name__}")
        if output.comm.world_ranks != self._comm.world_ranks:
            raise ValueError(f"{who} returned an array of other ranks; make it on pipeline.comm")
        if spec is None and output.shape:
            raise ValueError(f"{who} has shape {output.shape}; make it a scalar with kernels.mean")
        if spec is not None and (output.shape, output.dtype) != (spec.shape, spec.dtype):
            raise ValueError(
                f"{who} returned {output.dtype}{list(output.shape)}, "
                f"but its Boundary says {spec.dtype}{list(spec.shape)}"
            )


def _checked_boundaries(boundaries: Iterable[Boundary]) -> tuple[Boundary, ...]:
    given = tuple(boundaries) if np.iterable(boundaries) else (None,)
    if not all(isinstance(each, Boundary) for each in given):
        raise TypeError(
            f"boundaries must be a list with a Boundary between stages, not {boundaries!r}"
        )
    return given


def _micro_batch_rows(inputs: tuple[int, ...], labels: tuple[int, ...], count: int) -> int:
    if not inputs or inputs[:1] != labels[:1]:
        raise ValueError(
            f"inputs of shape {inputs} and labels of shape {labels} must have as many rows"
        )
    if inputs[0] % count or not inputs[0]:
        raise ValueError(
            f"a batch of {inputs[0]} rows cannot be cut into {count} equal micro-batches"
        )
    return inputs[0] // count
