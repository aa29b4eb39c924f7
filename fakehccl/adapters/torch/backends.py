"""Serves every backend that a program asks torch.distributed for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

import collectives
from collectives.adapters.torch import private
from collectives.adapters.torch.registration import create_served, serve_every_backend
from collectives.adapters.torch.store import open_store
from fakehccl.races.reporters import note_rendezvous

__tracebackhide__ = True


@contextmanager
def replacing_backends(on_replacing: Callable[[str], None]) -> Iterator[None]:
    """Make every group one of ours, the first included."""
    serve_every_backend()
    # Every way to make a group ends in these functions, whatever name it was imported under.
    with (
        private.create_group.replaced(_served(private.create_group.get(), on_replacing)),
        private.rendezvous.replaced(_rendezvous),
        private.nccl_timeout.replaced(dist.default_pg_timeout),
    ):
        yield


def _rendezvous(url: str, rank: int, size: int, **options: Any) -> Iterator[tuple[Any, int, int]]:
    """No address is used: the ranks can already reach each other."""
    world = collectives.init()
    shared = open_store(world)
    if timeout := options.get("timeout"):
        shared.set_timeout(timeout)
    yield shared, world.rank if rank == -1 else rank, world.size if size == -1 else size


def _served(create: Callable[..., Any], on_replacing: Callable[[str], None]) -> Callable[..., Any]:
    def create_group(
        size: int, rank: int, members: list[int], asked: str, shared: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if asked == "fake":  # the program wants torch's own stand-in
            return create(size, rank, members, asked, shared, *args, **kwargs)
        on_replacing(asked)
        if not dist.is_initialized():
            note_rendezvous()
        if size == -1:  # torch leaves the rendezvous of "mpi" to MPI
            shared, rank, size = next(_rendezvous("", -1, -1))
        return create_served(size, rank, members, asked, shared, *args, **kwargs)

    return create_group
