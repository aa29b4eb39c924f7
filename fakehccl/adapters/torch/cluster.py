"""The cluster that this rank runs on."""

import os

from collectives.registry import current_world
from fakehccl.adapters.registry import DEVICES_OUTSIDE_A_JOB
from fakehccl.hccl import state
from fakehccl.hccl.cluster import Cluster

_COUNT = "FAKEHCCL_DEVICE_COUNT"
_MOST_DEVICES = 128  # torch keeps an index in a signed byte


def current_cluster() -> Cluster | None:
    """None in a process that is no rank itself, and may start some."""
    return None if current_world() is None else state.current().cluster


def this_server() -> str:
    cluster = current_cluster()
    return "" if cluster is None else cluster.table.devices[state.current().rank].server_id


def devices_on_this_server(given: int | None) -> int:
    if chosen := os.environ.get(_COUNT):
        if not chosen.isdecimal() or not 1 <= int(chosen) <= _MOST_DEVICES:
            raise ValueError(f"{_COUNT}={chosen!r} is not a number from 1 to {_MOST_DEVICES}")
        return int(chosen)
    if given is not None or (cluster := current_cluster()) is None:
        return given or DEVICES_OUTSIDE_A_JOB
    return len(cluster.table.local_ranks(state.current().rank))
