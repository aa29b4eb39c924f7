"""Tells the process groups about the cluster that this rank runs on."""

from collections.abc import Iterator
from contextlib import contextmanager

from collectives.adapters.torch import machine
from collectives.registry import current_world
from fakehccl.hccl import state
from fakehccl.hccl.cluster import Cluster


def current_cluster() -> Cluster | None:
    """None in a script that is no rank itself, and may start some."""
    return None if current_world() is None else state.current().cluster


class RankMachine(machine.Machine):
    @property
    def chip(self) -> str | None:
        cluster = current_cluster()
        return cluster.chip.name if cluster and cluster.chip else None


@contextmanager
def describing_machine() -> Iterator[None]:
    before = machine.current
    if not isinstance(before, RankMachine):
        machine.current = RankMachine()
    try:
        yield
    finally:
        machine.current = before
