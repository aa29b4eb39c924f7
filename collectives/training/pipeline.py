"""Pipeline parallelism: consecutive blocks of ranks run consecutive parts of a model."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from collectives import kernels
from collectives._calls.arguments import as_integer
from collectives._calls.arrays import as_array
from collectives._calls.dtypes import as_dtype
from collectives.backend import Work
from collectives.communicator import Communicator
from collectives.kernels.computation import is_floating
from collectives.kernels.shards import ArraySpec, laid_out
from collectives.placeholder import Placeholder
from collectives.sharding.array import ShardedArray, checked_shape, replicated
from collectives.sharding.errors import LayoutError
from collectives.sharding.layouts.boxes import box_shape
from collectives.sharding.layouts.layout import Layout, check_layout
from collectives.sharding.shards import Local, view
from collectives.training.gradients import PendingGradient
from collectives.training.schedules import SCHEDULES, Task
from collectives.training.steps import Source, laid_like
from collectives.training.tape import Gradients, Tape, add_term, resolve_all, seed_for


@dataclass(frozen=True)
class Boundary:
    """Declares the activation that one stage of a `Pipeline` sends to the next.

    Because it is declared, no shapes are exchanged, and any stage can be dry-run alone.

    Args:
        shape: the activation's shape for one micro-batch, with None for its number of rows.
        layout: its layout, in ranks of one stage. Give the one that the sender computes it in, to
            avoid a redistribution.
        dtype: its dtype. A gradient is sent back only for a floating one.

    >>> from collectives.sharding import Layout, Mesh
    >>> from collectives.training import Boundary
    >>> Boundary((None, 64), Layout(Mesh(2), (None, 0))).dtype
    'float32'
    """

    shape: Sequence[int | None]
    layout: Layout
    dtype: DTypeLike = "float32"

    def __post_init__(self) -> None:
        check_layout(self.layout)
        if self.layout.partial:
            raise LayoutError(f"a boundary cannot have a pending sum, but it is {self.layout}")
        as_dtype(self.dtype)

    def _spec(self, comm: Communicator, rows: int) -> ArraySpec:
        shape = [rows if length is None else length for length in self.shape]
        return ArraySpec(checked_shape(comm, shape, self.layout), self.layout, as_dtype(self.dtype))


_Crossing = Boundary | Sequence[Boundary]
# One array, or a tuple of them.
_Arrays = Any


class Pipeline:
    """Splits a communicator into equal stages of consecutive ranks. Every rank must call this.

    Each rank exchanges data with the rank at the same position in the neighbouring stages.

    Args:
        comm: the ranks of all stages.
        boundaries: a `Boundary` between each stage and the next, or a tuple of them for several
            arrays. There is one more stage than there are entries.
        micro_batches: the number of equal parts to split each batch into.
        schedule: "1f1b" or "gpipe". Both give the same bits; "1f1b" holds fewer activations.

    Attributes:
        stage: this rank's stage, from 0.
        comm: that stage's communicator. Make the stage's parameters on it.
        micro_batch: during `forward`, the index of the micro-batch, for dropout's seed.

    >>> from collectives.sharding import Layout, Mesh
    >>> from collectives.training import Boundary, Pipeline
    >>> boundary = Boundary((None, 64), Layout(Mesh(2), (None, 0)))
    >>> fakehccl.run(lambda comm: Pipeline(comm, [boundary], micro_batches=4).stage, 4)
    [0, 0, 1, 1]
    """

    stage: int
    micro_batch: int
    comm: Communicator

    def __init__(
        self,
        comm: Communicator,
        boundaries: Iterable[_Crossing],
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
        self._count, self.micro_batch = micro_batches, 0
        self._tasks = SCHEDULES[schedule](self.stage, stages, micro_batches)
        self.comm = comm.group(range(self.stage * width, (self.stage + 1) * width))
        # One rank of each stage, in order. Messages on this group cannot match the user's.
        self._line = comm.group(range(place, comm.size, width))

    def gradients(
        self,
        forward: Callable[[_Arrays], _Arrays],
        loss: Callable[[_Arrays, _Arrays], ShardedArray],
        inputs: _Arrays,
        labels: _Arrays,
    ) -> tuple[ShardedArray | None, Gradients]:
        """Run one batch forward and backward. Return its loss, and this stage's gradients.

        The loss is the mean of the micro-batches' losses, and is None except on the last stage.

        Args:
            forward: this stage's part of the model, called as `forward(x)` for each micro-batch.
            loss: called on the last stage as `loss(output, labels)`. It returns a scalar.
            inputs, labels: the whole batch, on every rank. Each may be a tuple of arrays, which
                the functions then get as a tuple. Pass a Placeholder where a stage reads none.

        >>> from collectives import kernels
        >>> from collectives.sharding import Layout, Mesh, Parameter
        >>> from collectives.training import Boundary, Pipeline
        >>> def squared_error(y, labels):
        ...     return kernels.mean((y - labels) ** 2)
        >>> def program(comm):
        ...     boundary = Boundary((None,), Layout(Mesh(1), (None,)), "float64")
        ...     pipeline = Pipeline(comm, [boundary], micro_batches=2)
        ...     w = Parameter(pipeline.comm, "w", [2.0, 3.0][pipeline.stage])
        ...     x, labels = np.ones(4), np.full(4, 5.0)
        ...     loss, gradients = pipeline.gradients(lambda x: x * w, squared_error, x, labels)
        ...     return None if loss is None else loss.local.item(), gradients[w].local.item()
        >>> fakehccl.run(program, 2)
        [(None, 6.0), (1.0, 4.0)]
        """
        batch = _Batch(self, _as_arrays(inputs, "inputs"), _as_arrays(labels, "labels"))
        for task, index in self._tasks:
            if task == "forward":
                self.micro_batch = index
                batch.forward(index, forward, loss)
            else:
                batch.backward(index)
        return batch.finish()


class _Batch:
    """One stage's state while a batch is under way."""

    def __init__(self, pipeline: Pipeline, inputs: _Arrays, labels: _Arrays) -> None:
        self._comm, self._line, self._stage = pipeline.comm, pipeline._line, pipeline.stage
        self._inputs, self._labels, self._count = inputs, labels, pipeline._count
        self._rows = _micro_batch_rows(_each(inputs), _each(labels), self._count)
        specs = [_map(lambda b: b._spec(self._comm, self._rows), c) for c in pipeline._boundaries]
        self._incoming, self._outgoing = [None, *specs, None][self._stage : self._stage + 2]
        self._under_way: dict[int, tuple[Tape, _Arrays, _Arrays]] = {}
        # Each is waited on, to free its buffer, once that cannot block this stage for long.
        self._sends: dict[Task, list[Work[Any]]] = {}
        self._losses: list[ShardedArray] = []
        self._pending: dict[Source, PendingGradient] = {}

    def forward(self, index: int, forward: Callable[..., Any], loss: Callable[..., Any]) -> None:
        if self._incoming is None:
            x = self._micro_batch(self._inputs, index)
        else:
            x = _map(lambda spec: self._receive(spec, self._stage - 1), self._incoming)
        # Slice the labels before the tape opens, or its check would flag them as outside arrays.
        labels = self._micro_batch(self._labels, index) if self._outgoing is None else None
        with Tape() as tape:
            output = forward(x)
            if self._outgoing is None:
                output = loss(output, labels)
        self._check(output)
        if self._outgoing is None:
            self._losses.append(output)
        else:
            pairs = zip(_each(output), _each(self._outgoing), strict=True)
            leaving = [laid_out(y, spec.layout) for y, spec in pairs]
            self._send(("forward", index), leaving, self._stage + 1)
        self._under_way[index] = tape, x, output

    def backward(self, index: int) -> None:
        tape, x, output = self._under_way.pop(index)
        if self._outgoing is None:
            seeds = [(output, seed_for(output, 1 / self._count))]
        else:
            pairs = zip(_floating(output), _floating(self._outgoing), strict=True)
            seeds = [(y, self._receive(spec, self._stage + 1)) for y, spec in pairs]
            self._end_send(("forward", index))
        received = [] if self._incoming is None else _floating(x)
        pending = tape._backward(seeds, [*tape._parameters(), *received])
        if self._incoming is not None:
            grads = laid_like(received, [pending.pop(each, None) for each in received])
            self._end_send(("backward", index - 1))
            self._send(("backward", index), grads, self._stage - 1)
        for source, term in pending.items():
            add_term(self._pending, source, term)

    def finish(self) -> tuple[ShardedArray | None, Gradients]:
        self._end_send(("backward", self._count - 1))
        gradients = resolve_all(self._pending)
        if not self._losses:
            return None, gradients
        return kernels.mul(reduce(kernels.add, self._losses), 1 / self._count), gradients

    def _micro_batch(self, arrays: _Arrays, index: int) -> _Arrays:
        rows = slice(index * self._rows, (index + 1) * self._rows)

        def cut(whole: Local) -> ShardedArray:
            box = (rows, *(slice(0, length) for length in whole.shape[1:]))
            return replicated(self._comm, view(whole, box))

        return _map(cut, arrays)

    def _send(self, task: Task, arrays: Sequence[ShardedArray], stage: int) -> None:
        # Not a blocking send: under 1F1B, two neighbours send to each other at the same time.
        shards = [x._local for x in arrays if x._local is not None]
        self._sends[task] = [self._line.isend(shard, stage) for shard in shards]

    def _end_send(self, task: Task) -> None:
        for work in self._sends.pop(task, []):
            work.wait()

    def _receive(self, spec: ArraySpec, stage: int) -> ShardedArray:
        local = None
        if (box := spec.layout.box(spec.shape, self._comm.rank)) is not None:
            local = self._line.recv(stage, like=Placeholder(box_shape(box), spec.dtype))
        return ShardedArray._adopt(self._comm, local, spec.shape, spec.layout, spec.dtype)

    def _check(self, output: object) -> None:
        specs = self._outgoing
        who = "the loss" if specs is None else f"stage {self._stage}"
        if not isinstance(specs, tuple):
            self._check_array(who, output, specs)
        elif isinstance(output, tuple) and len(output) == len(specs):
            for y, spec in zip(output, specs, strict=True):
                self._check_array(who, y, spec)
        else:
            raise TypeError(
                f"{who} has {len(specs)} Boundaries, so it must return a tuple of as many"
            )

    def _check_array(self, who: str, output: object, spec: ArraySpec | None) -> None:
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


def _each(given: _Arrays) -> tuple[Any, ...]:
    return given if isinstance(given, tuple) else (given,)


def _map(fn: Callable[[Any], Any], given: _Arrays) -> _Arrays:
    return tuple(map(fn, given)) if isinstance(given, tuple) else fn(given)


def _floating(given: _Arrays) -> list[Any]:
    return [x for x in _each(given) if is_floating(x.dtype)]


def _as_arrays(given: Any, name: str) -> _Arrays:
    """A tuple of arrays stays a tuple. One of numbers, or of rows of them, is one array."""
    if isinstance(given, tuple) and any(isinstance(x, np.ndarray | Placeholder) for x in given):
        return tuple(as_array(x, name) for x in given)
    return as_array(given, name)


def _checked_boundaries(boundaries: Iterable[_Crossing]) -> tuple[_Crossing, ...]:
    given = tuple(boundaries) if np.iterable(boundaries) else (None,)
    crossings = tuple(tuple(each) if isinstance(each, list) else each for each in given)
    if not all(each and all(isinstance(b, Boundary) for b in _each(each)) for each in crossings):
        raise TypeError(
            "boundaries must be a list with a Boundary between stages, or a tuple of them, "
            f"not {boundaries!r}"
        )
    return cast(tuple[_Crossing, ...], crossings)


def _micro_batch_rows(inputs: Sequence[Local], labels: Sequence[Local], count: int) -> int:
    first = inputs[0].shape
    for name, arrays in (("labels", labels), ("inputs", inputs)):
        for x in arrays:
            if not first or x.shape[:1] != first[:1]:
                raise ValueError(
                    f"inputs of shape {first} and {name} of shape {x.shape} must have as many rows"
                )
    if first[0] % count or not first[0]:
        raise ValueError(
            f"a batch of {first[0]} rows cannot be cut into {count} equal micro-batches"
        )
    return first[0] // count
