"""Serves every backend that a program asks torch.distributed for."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qsl

import torch.distributed as dist

import collectives
from collectives import Communicator
from collectives.adapters.torch import private
from collectives.adapters.torch.registration import create_served, serve_every_backend
from collectives.adapters.torch.store import open_store
from fakehccl.adapters.registry import Host
from fakehccl.adapters.torch.refusals import refusing_unserved
from fakehccl.races.reporters import note_rendezvous

__tracebackhide__ = True


@contextmanager
def replacing_backends(host: Host) -> Iterator[None]:
    """Make every group one of ours, the first included."""
    serve_every_backend()
    served = _Served(host, private.create_group.get())
    # Every way to make a group ends in these functions, whatever name it was imported under.
    with (
        private.create_group.replaced(served.create_group),
        private.rendezvous.replaced(served.rendezvous),
        private.nccl_timeout.replaced(dist.default_pg_timeout),
        refusing_unserved(),
    ):
        yield


class _Served:
    def __init__(self, host: Host, create: Callable[..., Any]) -> None:
        self._host, self._create = host, create
        self._has_met = False
        """Whether the rendezvous for the next world is over. A program with a store has none."""

    def rendezvous(
        self, url: str, rank: int, size: int, timeout: timedelta | None = None
    ) -> Iterator[tuple[Any, int, int]]:
        """No address is used: the ranks can already reach each other."""
        self._meet(url, rank, size, timeout)
        world = collectives.init()
        shared = open_store(world)
        if timeout:
            shared.set_timeout(timeout)
        yield shared, world.rank if rank == -1 else rank, world.size if size == -1 else size

    def create_group(
        self,
        size: int,
        rank: int,
        members: list[int],
        asked: str,
        shared: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if asked == "fake":  # the program wants torch's own stand-in
            return self._create(size, rank, members, asked, shared, *args, **kwargs)
        if size == -1:  # torch leaves the rendezvous of "mpi" to MPI
            shared, rank, size = next(self.rendezvous("env://", -1, -1))
        if not dist.is_initialized():
            if not self._has_met and not isinstance(kwargs.get("backend_options"), Communicator):
                self._meet("", rank, size, kwargs.get("timeout"))
            self._has_met = False
            note_rendezvous()
            if size == 1:
                self._host.say("the world has one rank, so nothing is exchanged; give -n for more")
        replaced = "default backend" if asked == "undefined" else f"backend {str(asked)!r}"
        where = "MPI" if self._host.backend == "mpi" else "emulated ranks"
        self._host.say(f"torch.distributed's {replaced} is served on {where}")
        return create_served(size, rank, members, asked, shared, *args, **kwargs)

    def _meet(self, url: str, rank: int, size: int, timeout: timedelta | None) -> None:
        address, _, query = url.partition("?")
        given = {name.lower(): os.environ.get(name) for name in ("RANK", "WORLD_SIZE")}
        given.update(parse_qsl(query))
        rank = int(given["rank"] or -1) if rank == -1 else rank
        size = int(given["world_size"] or -1) if size == -1 else size
        if address == "env://":
            address += os.environ.get("MASTER_PORT", "")
        self._host.meet(address, rank, size, timeout.total_seconds() if timeout else None)
        self._has_met = True
