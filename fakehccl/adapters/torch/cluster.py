"""The cluster that this rank runs on."""

import os

from collectives.registry import current_world
from fakehccl.hccl import state
from fakehccl.hccl.cluster import Cluster

DEVICES_OUTSIDE_A_JOB = 2
"""What a script or a test sees before it starts ranks of its own: the fewest that communicate."""


def current_cluster() -> Cluster | None:
    """None in a process that is no rank itself, and may start some."""
    return None if current_world() is None else state.current().cluster


def this_server() -> str:
    cluster = current_cluster()
    return "" if cluster is None else cluster.table.devices[state.current().rank].server_id


def devices_on_this_server() -> int:
    if (cluster := current_cluster()) is None:
        return int(os.environ.get("FAKEHCCL_DEVICE_COUNT", DEVICES_OUTSIDE_A_JOB))
    return len(cluster.table.local_ranks(state.current().rank))
