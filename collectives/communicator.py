"""The interface that programs are written against."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Self

from collectives._calls import operations
from collectives._calls.arrays import Array
from collectives._calls.dispatch import Dispatcher
from collectives._diagnostics.format import format_ranks
from collectives._trace.trace import Trace, watch_rank
from collectives.backend import Backend, Work

__tracebackhide__ = True

Sizes = Sequence[int] | Array | None


class Communicator:
    """One rank's handle on a group of ranks. Get the world's from `collectives.init()`.

    `x` is anything that `np.asarray` takes, and is never changed. A result is a new array, or
    `out` if that is given. `root`, `dst` and `src` count within this communicator. Each i-form
    starts the same call and gives a `Work`, whose `wait()` gives the result.
    """

    def __init__(self, backend: Backend, *, trace: Trace | None = None) -> None:
        if not isinstance(backend, Backend):
            raise TypeError(
                f"backend={backend!r} is not a collectives.Backend; "
                "to choose one by name, call collectives.init(backend)"
            )
        self._dispatcher = Dispatcher(backend, watch_rank(trace, backend))

    @classmethod
    def _over(cls, dispatcher: Dispatcher) -> Self:
        comm = cls.__new__(cls)
        comm._dispatcher = dispatcher
        return comm

    def _unguarded(self) -> Self:
        """A handle whose i-forms use buffers in place, for frameworks with looser rules."""
        own = self._dispatcher
        dispatcher = Dispatcher(own.backend, own.watchers, own.number, own.waived)
        dispatcher.guards = False
        return self._over(dispatcher)

    def _unwatched(self) -> Self:
        """A handle for the library's own handshakes, which traces and faults do not see."""
        return self._over(Dispatcher(self._dispatcher.backend))

    @property
    def rank(self) -> int:
        return self._dispatcher.backend.rank

    @property
    def size(self) -> int:
        return len(self._dispatcher.backend.world_ranks)

    @property
    def world_ranks(self) -> tuple[int, ...]:
        """The members, in order, numbered as in the whole job."""
        return self._dispatcher.backend.world_ranks

    @property
    def backend(self) -> str:
        """The backend's name, such as "mpi" or "fakehccl"."""
        return self._dispatcher.backend.name

    def all_reduce(self, x: Any, op: str = "sum", *, out: Any = None) -> Any:
        """Every rank gets the left fold of all `x`: "sum", "prod", "max", "min" or "avg"."""
        return self._dispatcher.run("all_reduce", x, (op,), out)

    def reduce(self, x: Any, op: str = "sum", root: int = 0, *, out: Any = None) -> Any:
        """Like `all_reduce`, but ranks other than `root` get None."""
        return self._dispatcher.run("reduce", x, (op, root), out)

    def reduce_scatter(
        self, x: Any, op: str = "sum", *, axis: int = 0, sizes: Sizes = None, out: Any = None
    ) -> Any:
        """Reduce, and give each rank its part along `axis`: equal parts, or `sizes`."""
        return self._dispatcher.run("reduce_scatter", x, (op, axis, sizes), out)

    def broadcast(self, x: Any, root: int = 0, *, out: Any = None) -> Any:
        """Every rank gets the root's `x`. Elsewhere `x` only states the shape and dtype."""
        return self._dispatcher.run("broadcast", x, (root,), out)

    def all_gather(self, x: Any, *, axis: int = 0, sizes: Sizes = None, out: Any = None) -> Any:
        """Concatenate all `x` along `axis`. If their lengths differ, give them as `sizes`."""
        return self._dispatcher.run("all_gather", x, (axis, sizes), out)

    def gather(
        self, x: Any, root: int = 0, *, axis: int = 0, sizes: Sizes = None, out: Any = None
    ) -> Any:
        """Like `all_gather`, but ranks other than `root` get None."""
        return self._dispatcher.run("gather", x, (root, axis, sizes), out)

    def scatter(
        self, x: Any, root: int = 0, *, axis: int = 0, sizes: Sizes = None, out: Any = None
    ) -> Any:
        """Give each rank its part of the root's `x`. Elsewhere `x` states the full shape."""
        return self._dispatcher.run("scatter", x, (root, axis, sizes), out)

    def all_to_all(
        self,
        x: Any,
        *,
        split_axis: int = 0,
        concat_axis: int = 0,
        send_sizes: Sizes = None,
        recv_sizes: Sizes = None,
        out: Any = None,
    ) -> Any:
        """Cut `x` along `split_axis`, send part j to rank j, and join what comes.

        `send_sizes[j]` is the length along `split_axis` for rank j, and `recv_sizes[i]` the length
        along `concat_axis` from rank i. Given only `send_sizes`, the ranks exchange them first.
        """
        axes = split_axis, concat_axis
        if send_sizes is not None and recv_sizes is None:
            return operations.all_to_all_asking_sizes(self._dispatcher, x, axes, send_sizes, out)
        return self._dispatcher.run("all_to_all", x, (*axes, send_sizes, recv_sizes), out)

    def barrier(self) -> None:
        """Wait until every rank has called this."""
        operations.start_barrier(self._dispatcher, is_blocking=True).wait()

    def send(self, x: Any, dst: int | None, *, tag: int = 0) -> None:
        """Send `x`, and wait for its receive. None as `dst` does nothing."""
        operations.start_exchange(
            self._dispatcher, "send", x, dst, None, None, None, tag, is_blocking=True
        ).wait()

    def recv(self, src: int | None, *, like: Any = None, out: Any = None, tag: int = 0) -> Any:
        """Receive an array like `like`, or into `out`. None as `src` gives None."""
        return operations.start_exchange(
            self._dispatcher, "recv", None, None, src, like, out, tag, is_blocking=True
        ).wait()

    def sendrecv(
        self,
        x: Any,
        dst: int | None,
        src: int | None,
        *,
        like: Any = None,
        out: Any = None,
        tag: int = 0,
    ) -> Any:
        """Send and receive at once, so that rings cannot deadlock. `like` defaults to `x`."""
        return operations.start_exchange(
            self._dispatcher, "sendrecv", x, dst, src, like, out, tag, is_blocking=True
        ).wait()

    def iall_reduce(self, x: Any, op: str = "sum", *, out: Any = None) -> Work[Any]:
        return self._dispatcher.start("all_reduce", x, (op,), out)

    def ireduce(self, x: Any, op: str = "sum", root: int = 0, *, out: Any = None) -> Work[Any]:
        return self._dispatcher.start("reduce", x, (op, root), out)

    def ireduce_scatter(
        self, x: Any, op: str = "sum", *, axis: int = 0, sizes: Sizes = None, out: Any = None
    ) -> Work[Any]:
        return self._dispatcher.start("reduce_scatter", x, (op, axis, sizes), out)

    def ibroadcast(self, x: Any, root: int = 0, *, out: Any = None) -> Work[Any]:
        return self._dispatcher.start("broadcast", x, (root,), out)

    def iall_gather(
        self, x: Any, *, axis: int = 0, sizes: Sizes = None, out: Any = None
    ) -> Work[Any]:
        return self._dispatcher.start("all_gather", x, (axis, sizes), out)

    def igather(
        self, x: Any, root: int = 0, *, axis: int = 0, sizes: Sizes = None, out: Any = None
    ) -> Work[Any]:
        return self._dispatcher.start("gather", x, (root, axis, sizes), out)

    def iscatter(
        self, x: Any, root: int = 0, *, axis: int = 0, sizes: Sizes = None, out: Any = None
    ) -> Work[Any]:
        return self._dispatcher.start("scatter", x, (root, axis, sizes), out)

    def iall_to_all(
        self,
        x: Any,
        *,
        split_axis: int = 0,
        concat_axis: int = 0,
        send_sizes: Sizes = None,
        recv_sizes: Sizes = None,
        out: Any = None,
    ) -> Work[Any]:
        """Unlike the blocking call, this needs `recv_sizes` wherever it gets `send_sizes`."""
        args = split_axis, concat_axis, send_sizes, recv_sizes
        return self._dispatcher.start("all_to_all", x, args, out)

    def ibarrier(self) -> Work[None]:
        return operations.start_barrier(self._dispatcher, is_blocking=False)

    def isend(self, x: Any, dst: int | None, *, tag: int = 0) -> Work[None]:
        return operations.start_exchange(
            self._dispatcher, "send", x, dst, None, None, None, tag, is_blocking=False
        )

    def irecv(
        self, src: int | None, *, like: Any = None, out: Any = None, tag: int = 0
    ) -> Work[Any]:
        return operations.start_exchange(
            self._dispatcher, "recv", None, None, src, like, out, tag, is_blocking=False
        )

    def isendrecv(
        self,
        x: Any,
        dst: int | None,
        src: int | None,
        *,
        like: Any = None,
        out: Any = None,
        tag: int = 0,
    ) -> Work[Any]:
        return operations.start_exchange(
            self._dispatcher, "sendrecv", x, dst, src, like, out, tag, is_blocking=False
        )

    def broadcast_object(self, obj: Any, root: int = 0) -> Any:
        """Every rank, the root too, gets a copy of the root's `obj`, made by pickling."""
        return operations.broadcast_object(self._dispatcher, obj, root)

    def all_gather_object(self, obj: Any) -> list[Any]:
        """Copies of every rank's `obj`, in rank order, made by pickling."""
        return operations.all_gather_object(self._dispatcher, obj)

    def split(self, color: int | None, key: int = 0) -> Communicator | None:
        """All ranks call this. Those of one color form a communicator, ordered by key and rank."""
        dispatcher = operations.split(self._dispatcher, color, key)
        return None if dispatcher is None else Communicator._over(dispatcher)

    def group(self, ranks: Iterable[int]) -> Communicator:
        """A new communicator of `ranks`, in that order. Only they call this, and it waits for all.

        It still works after a rank is lost, so survivors can go on together.
        """
        return Communicator._over(operations.group(self._dispatcher, ranks))

    def close(self) -> None:
        """Release this handle. It does not wait for other ranks, and never finalizes MPI."""
        if not self._dispatcher.is_closed:
            self._dispatcher.is_closed = True
            for group in filter(None, self._dispatcher.kept_groups.values()):
                group.close()
            self._dispatcher.backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError(
            "a Communicator belongs to one rank, and cannot be pickled; pass its world_ranks"
        )

    def __deepcopy__(self, memo: object) -> Self:
        return self  # a copy of a model that holds a communicator must talk to the same peers

    def __copy__(self) -> Self:
        return self

    def __repr__(self) -> str:
        members = format_ranks(self.world_ranks)
        return f"<Communicator: rank {self.rank} of {self.size} on {self.backend}, world {members}>"
