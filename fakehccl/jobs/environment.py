"""The environment variables that tell a rank who and where it is."""

import os
import socket

from fakehccl.hccl.cluster import Cluster

LOOPBACK = "127.0.0.1"

_TORCH_DEFAULT_PORT = 29500


def variables(rank: int, size: int) -> dict[str, str]:
    """What torchrun sets for a job on one host."""
    return {
        "RANK": str(rank),
        "WORLD_SIZE": str(size),
        "LOCAL_RANK": str(rank),
        "LOCAL_WORLD_SIZE": str(size),
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(_TORCH_DEFAULT_PORT),
    }


def job_variables(
    rank: int, cluster: Cluster, table_file: str | os.PathLike[str], master: tuple[str, int]
) -> dict[str, str]:
    """Those, and HCCL's, for a rank of `cluster`."""
    address, port = master
    meeting_point = {"MASTER_ADDR": address, "MASTER_PORT": str(port)}
    return variables(rank, cluster.size) | meeting_point | cluster.environment(rank, table_file)


def free_port() -> int:
    """A port that nobody uses now, so that jobs on one machine do not collide."""
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])
