"""Makes the groups that torch asks for under the name "hccl"."""

import atexit
from typing import Any

import torch.distributed as dist

import collectives
from collectives._diagnostics.callsite import hide_packages
from collectives.adapters.torch import private
from collectives.adapters.torch.group import NAME, ProcessGroup
from collectives.adapters.torch.store import open_store
from collectives.communicator import Communicator

__tracebackhide__ = True


def init_process_group(comm: Communicator | None = None) -> None:
    """Initialise torch.distributed with `comm` as its world; by default, `collectives.init()`.

    It needs none of torchrun's variables, so it works under a plain `mpiexec`.
    """
    if comm is None:
        comm = collectives.init()
    elif not isinstance(comm, Communicator):
        raise TypeError(f"comm={comm!r} is not a Communicator; pass one, or nothing for the world")
    if dist.is_initialized():
        raise ValueError("torch.distributed is initialised already; call destroy_process_group()")
    dist.init_process_group(
        NAME, store=open_store(comm), rank=comm.rank, world_size=comm.size, pg_options=comm
    )


def register() -> None:
    hide_packages("torch")
    dist.Backend.register_backend(NAME, _create_group, extended_api=True, devices=["cpu"])


def live_groups() -> list[ProcessGroup]:
    return [group for group in private.groups.get() if isinstance(group, ProcessGroup)]


def finish_groups() -> None:
    """A program may end without destroying its groups, and torch leaves Works unwaited."""
    for group in live_groups():
        group.finish()


def _create_group(request: Any, options: object) -> ProcessGroup:
    default = dist.group.WORLD
    if isinstance(default, ProcessGroup):
        world = default.comm
    elif isinstance(options, Communicator):
        world = options
    else:
        world = collectives.init(timeout=request.timeout.total_seconds())

    # Last in, first out: this runs before the backend's own check for leaks.
    atexit.unregister(finish_groups)
    atexit.register(finish_groups)

    if default is None:
        _require_same_place(world, request.group_rank, request.group_size)
        return ProcessGroup(world, request.store, owns_comm=False)
    _require_same_place(world, default.rank(), default.size())
    return ProcessGroup(world.group(request.global_ranks_in_group), request.store, owns_comm=True)


def _require_same_place(world: Communicator, rank: int, size: int) -> None:
    if (rank, size) != (world.rank, world.size):
        raise ValueError(
            f"init_process_group was told that this is rank {rank} of {size}, but it runs as rank "
            f"{world.rank} of {world.size} on {world.backend}; start {size} ranks, and pass each "
            "its own rank"
        )
