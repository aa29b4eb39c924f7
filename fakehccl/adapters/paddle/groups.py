"""`init_parallel_env` and `new_group`, which keep their own code and get our process groups."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
import paddle
from paddle.base import core
from paddle.distributed import collective, parallel
from paddle.distributed.communication.group import Group

import collectives
from collectives import Communicator, MismatchError, UnsupportedError
from collectives._calls import access
from collectives._checks.waivers import how_to_waive
from collectives._diagnostics.callsite import call_site, format_site
from collectives._diagnostics.format import format_ranks
from collectives.registry import current_world
from fakehccl.adapters.paddle.calls.backends import BACKENDS
from fakehccl.adapters.paddle.calls.process_group import ProcessGroup
from fakehccl.adapters.paddle.device import Devices
from fakehccl.adapters.paddle.patching import Patch
from fakehccl.adapters.registry import Host

__tracebackhide__ = True

_NCCL_VERSION = 22000
"""Paddle asks for 2.10 before it leaves ReduceOp.AVG to the process group."""


class Groups:
    """The process groups of this rank."""

    def __init__(self, host: Host, devices: Devices) -> None:
        self._host, self._devices = host, devices
        self._world: Communicator | None = None
        self._made: list[ProcessGroup] = []
        self._for_reshards: dict[tuple[int, ...], ProcessGroup] = {}

    def world(self) -> Communicator:
        if self._world is None:
            if current_world() is None:
                raise UnsupportedError(
                    "this script communicates, but does not run as a rank; pass -n to "
                    "`fakehccl run`, or start the ranks with paddle.distributed.spawn"
                )
            self._world = collectives.init()
        return self._world

    def for_reshards(self, ranks: tuple[int, ...]) -> ProcessGroup:
        """The group in which these ranks of a mesh reshard. Paddle makes it on first use."""
        if ranks not in self._for_reshards:
            world = self.world()
            if max(ranks) >= world.size:
                raise ValueError(
                    f"a ProcessMesh has rank {max(ranks)}, but the job has {world.size} "
                    f"ranks; start at least {max(ranks) + 1}, or make the mesh smaller"
                )
            backend = BACKENDS[self._devices.chosen_backend or self._devices.default_backend]
            self._for_reshards[ranks] = ProcessGroup(world.group(ranks), backend)
        return self._for_reshards[ranks]

    def finish(self) -> None:
        """Wait for the tasks that nobody has waited on."""
        for group in self._made:
            group.poster.finish_all()

    def patches(self) -> Iterator[Patch]:
        init, create_impl = Group.__init__, "_new_process_group_impl"

        def init_group(
            group: Group,
            rank_in_group: int,
            id: int,
            ranks: list[int],
            pg: Any = None,
            name: str | None = None,
        ) -> None:
            if isinstance(pg, str):
                pg = self._create(pg, id, rank_in_group, ranks)
            init(group, rank_in_group, id, ranks, pg, name)

        # Only the Group is told the members, so the backend's name is passed on to it.
        yield Patch(collective, create_impl, lambda backend, *args, **kwargs: backend)
        yield Patch(parallel, create_impl, lambda backend, *args, **kwargs: backend)
        yield Patch(Group, "__init__", init_group)
        yield Patch(parallel, "_is_cpuonly", _check_backend)
        yield Patch(parallel, "_valid_backend_list", [*collective._valid_backend_list, "auto"])
        yield Patch(parallel, "_set_expected_place", lambda place: self._devices.move_to_own())
        yield Patch(parallel, "_check_var_exists", lambda name: None)  # we need no address
        yield Patch(parallel, "_print_modified_flags", lambda flags: None)
        yield Patch(core, "create_or_get_global_tcp_store", _NoStore)
        yield Patch(core, "nccl_version", lambda: _NCCL_VERSION, is_new=True)
        yield Patch(core.CommContextManager, "set_device_id", lambda device: None, is_new=True)

    def _create(self, backend: str, number: int, rank: int, ranks: list[int]) -> ProcessGroup:
        comm = self.world()
        _check_backend(backend)
        if backend == "auto":
            backend = self._devices.backend
        if number == 0:
            if (rank, len(ranks)) != (comm.rank, comm.size):
                raise ValueError(
                    f"PADDLE_TRAINER_ID and PADDLE_TRAINERS_NUM say rank {rank} of {len(ranks)}, "
                    f"but this is rank {comm.rank} of {comm.size}; leave them as they were set"
                )
            where = "MPI" if self._host.backend == "mpi" else "emulated ranks"
            self._host.say(f"Paddle's backend {backend!r} is served on {where}")
        else:
            comm = comm.group(ranks)
            if not access.is_waived(comm, "groups"):
                _require_one_number(comm, number)
        self._made.append(ProcessGroup(comm, BACKENDS[backend]))
        return self._made[-1]


def _check_backend(backend: str) -> bool:
    """Replaces `_is_cpuonly`, the first check that `init_parallel_env` makes of a backend."""
    if not paddle.in_dynamic_mode():
        raise UnsupportedError(
            "Paddle's static graph mode is not served; leave out paddle.enable_static()"
        )
    if backend not in ("auto", *BACKENDS):
        raise UnsupportedError(
            f"Paddle's backend {backend!r} is not served; "
            "set PADDLE_DISTRI_BACKEND to nccl, xccl, bkcl or gloo, or leave it out"
        )
    return True


def _require_one_number(comm: Communicator, number: int) -> None:
    """Paddle numbers groups by counting `new_group` calls, and members meet under that number."""
    site = call_site()
    numbers = access.run_unnumbered(comm, "all_gather", np.array([number]), site, 0, None)
    if len(set(numbers)) > 1:
        behind = [r for r, n in zip(comm.world_ranks, numbers, strict=True) if n < max(numbers)]
        raise MismatchError(
            f"{format_ranks(behind)} had called new_group fewer times than the other members when "
            f"the group of {format_ranks(comm.world_ranks)} was made, at {format_site(site)}\n"
            "On hardware they would wait for each other under different group ids. "
            "Call new_group on every rank, members or not, in the same order.\n"
            + how_to_waive("groups")
        )


class _NoStore:
    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UnsupportedError(
            f"Paddle's TCP store ({name}) is not served; share values with broadcast_object_list"
        )
