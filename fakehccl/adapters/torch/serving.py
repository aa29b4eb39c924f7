"""Changes to PyTorch that last while we serve its groups, and are then undone."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist

import collectives
from collectives.adapters.torch import private, stores
from collectives.adapters.torch.group import NAME
from fakehccl.adapters.torch import caches, exclusive, store
from fakehccl.runtime import backend

__tracebackhide__ = True

stores.OPENERS[backend.NAME] = store.open_store

_monitored_barrier = private.Name("torch.distributed", "monitored_barrier")
_patches = ExitStack()
_listeners: list[Callable[[str], None]] = []


@contextmanager
def serving(on_replacing: Callable[[str], None] = lambda asked: None) -> Iterator[None]:
    """Serve every group as "hccl". Ranks may enter and leave in any order: the last one undoes."""
    global _patches
    if not _listeners:
        _patches = _patch()
    _listeners.append(on_replacing)
    try:
        yield
    finally:
        _listeners.remove(on_replacing)
        if not _listeners:
            _patches.close()


def _patch() -> ExitStack:
    # Every way to make a group ends in these functions, whatever name it was imported under.
    with ExitStack() as stack:
        stack.enter_context(private.create_group.replaced(_as_hccl(private.create_group.get())))
        stack.enter_context(private.rendezvous.replaced(_rendezvous))
        stack.enter_context(private.nccl_timeout.replaced(dist.default_pg_timeout))
        stack.enter_context(_monitored_barrier.replaced(_plain_barrier))
        stack.enter_context(exclusive.profiler())
        stack.enter_context(exclusive.custom_ops())
        stack.enter_context(caches.meshes_by_rank())
        stack.enter_context(caches.compiled_code_by_rank())
        private.isolate_group_registry(True)
        stack.callback(private.isolate_group_registry, False)
        return stack.pop_all()


def _rendezvous(url: str, rank: int, size: int, **options: Any) -> Iterator[tuple[Any, int, int]]:
    """No address is used: the ranks can already reach each other."""
    world = collectives.init()
    shared = stores.open_store(world)
    yield shared, world.rank if rank == -1 else rank, world.size if size == -1 else size


def _as_hccl(create: Callable[..., Any]) -> Callable[..., Any]:
    def create_hccl(
        size: int, rank: int, members: list[int], asked: str, shared: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if asked == "fake":  # the program wants torch's own stand-in
            return create(size, rank, members, asked, shared, *args, **kwargs)
        if asked != NAME:
            _listeners[0](asked)
        if size == -1:  # torch leaves the rendezvous of "mpi" to MPI
            shared, rank, size = next(_rendezvous("", -1, -1))
        return create(size, rank, members, dist.Backend(NAME), shared, *args, **kwargs)

    return create_hccl


def _plain_barrier(group: Any = None, timeout: object = None, wait_all_ranks: bool = False) -> None:
    """Torch keeps `monitored_barrier` for gloo. Any barrier of ours names absent ranks."""
    dist.barrier(group)
