"""Which device of which server runs each rank."""

from __future__ import annotations

import json
import operator
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from collectives._files import write_file
from fakehccl.hccl.table_forms import Device, read_table
from fakehccl.hccl.table_json import RankTableError, read_json

__all__ = ["Device", "RankTable", "RankTableError"]

MAX_RANKS = 2**18  # so that whatever `make` gives can be saved and loaded again


class RankTable:
    """An HCCL rank table. Get one from `RankTable.load` or `RankTable.make`."""

    def __init__(self, devices: Iterable[Device], pods: Mapping[str, str] | None = None) -> None:
        if isinstance(devices, str | os.PathLike | Mapping | int):
            raise TypeError("call RankTable.load(path) or RankTable.make(servers, devices)")
        self._devices = tuple(devices)
        self._pods = dict(pods or {})
        servers: dict[str, list[int]] = {}
        for rank, device in enumerate(self._devices):
            servers.setdefault(device.server_id, []).append(rank)
        self._servers = {server: tuple(ranks) for server, ranks in servers.items()}

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> RankTable:
        """Read a table in any of HCCL's forms. Warn of what we accept and HCCL may not."""
        top = read_json(os.fsdecode(path))
        table = cls(*read_table(top))
        for doubt in top.source.doubts:
            warnings.warn(f"{top.source.path}: {doubt}", stacklevel=2)
        return table

    @classmethod
    def make(cls, servers: int, devices: int) -> RankTable:
        """Describe `servers` servers of `devices` devices each, ranked server by server."""
        servers, devices = operator.index(servers), operator.index(devices)
        if min(servers, devices) < 1 or servers * devices > MAX_RANKS:
            raise RankTableError(
                f"cannot make {servers} servers of {devices} devices: a table needs at least "
                f"one of each, and at most {MAX_RANKS:,} ranks"
            )
        return fill_servers(servers * devices, devices)

    @property
    def size(self) -> int:
        """The number of ranks."""
        return len(self._devices)

    @property
    def devices(self) -> tuple[Device, ...]:
        """Each rank's `server_id` and `device_id`."""
        return self._devices

    @property
    def servers(self) -> dict[str, tuple[int, ...]]:
        """Each server's ranks, with servers in the order of their first rank."""
        return dict(self._servers)

    @property
    def super_pods(self) -> dict[str, tuple[str, ...]]:
        """Each super pod's servers. Only version 1.2 has any."""
        pods: dict[str, list[str]] = {}
        for server, pod in self._pods.items():
            pods.setdefault(pod, []).append(server)
        return {pod: tuple(servers) for pod, servers in pods.items()}

    def local_ranks(self, rank: int) -> tuple[int, ...]:
        """Return the ranks on the same server as `rank`, itself included, in rising order."""
        if not 0 <= rank < self.size:
            raise ValueError(f"rank {rank} is not in a table of ranks 0 to {self.size - 1}")
        return self._servers[self._devices[rank].server_id]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write version 1.0, or 1.2 if there are super pods. Only ids are written, no addresses."""
        document: dict[str, Any] = {
            "version": "1.2" if self._pods else "1.0",
            "status": "completed",
            "server_count": str(len(self._servers)),
            "server_list": [
                {
                    "server_id": server,
                    "device": [
                        {"device_id": str(self._devices[rank].device_id), "rank_id": str(rank)}
                        for rank in ranks
                    ],
                }
                for server, ranks in self._servers.items()
            ],
        }
        if self._pods:
            document["super_pod_list"] = [
                {"super_pod_id": pod, "server_list": [{"server_id": server} for server in servers]}
                for pod, servers in self.super_pods.items()
            ]
        write_file(path, json.dumps(document, indent=2).encode(), b"\n")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RankTable):
            return NotImplemented
        return (self._devices, self._pods) == (other._devices, other._pods)

    def __hash__(self) -> int:
        return hash((self.size, len(self._servers)))

    def __repr__(self) -> str:
        return f"<RankTable: size {self.size}, servers {len(self._servers)}>"


def fill_servers(size: int, per_server: int) -> RankTable:
    """Place `size` ranks on servers of `per_server` devices. The last server may be part full."""
    return RankTable(Device(f"server{r // per_server}", r % per_server) for r in range(size))
