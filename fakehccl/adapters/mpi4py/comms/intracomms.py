"""`Intracomm`, and the communicators with a topology."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, Self

from collectives import Communicator, Trace, init
from collectives.registry import ambient_world, current_world
from fakehccl.adapters.mpi4py import constants as mpi
from fakehccl.adapters.mpi4py.comms import creation
from fakehccl.adapters.mpi4py.comms.classes import CLASSES, Comm, Intercomm
from fakehccl.adapters.mpi4py.comms.collectives import NeighborCollectives, Scans
from fakehccl.adapters.mpi4py.comms.groups import Group
from fakehccl.adapters.mpi4py.comms.objects import by_destination, exchange, fold_objects
from fakehccl.adapters.mpi4py.comms.state import CommState
from fakehccl.adapters.mpi4py.comms.topologies import Grid, Topology
from fakehccl.adapters.mpi4py.data.ops import SUM
from fakehccl.adapters.mpi4py.errors import fail, refusing
from fakehccl.adapters.mpi4py.handles import State
from fakehccl.adapters.mpi4py.info import INFO_NULL, Info

__tracebackhide__ = True


class Intracomm(Comm, Scans):
    def __new__(cls, comm: Comm | None = None, *args: Any, **kwargs: Any) -> Self:
        if isinstance(comm, Comm) and getattr(comm._state, "remote", None):
            raise TypeError("this communicator is not an intracommunicator")
        return super().__new__(cls, comm)

    def scan(self, sendobj: Any, op: Any = SUM) -> Any:
        return fold_objects(self._live(), "scan", sendobj, op, self._live().rank + 1)

    def exscan(self, sendobj: Any, op: Any = SUM) -> Any:
        return fold_objects(self._live(), "exscan", sendobj, op, self._live().rank)

    def Create_group(self, group: Group, tag: int = 0) -> Any:
        return self._plain(
            creation.create_from_groups(self._live(), "Create_group", tag, group._members)
        )

    @classmethod
    def Create_from_group(
        cls,
        group: Group,
        stringtag: str = "org.mpi4py",
        info: Info = INFO_NULL,
        errhandler: Any = None,
    ) -> Self:
        return cls._of(
            creation.create_from_groups(None, "Create_from_group", stringtag, group._members)
        )

    def Create_intercomm(
        self, local_leader: int, peer_comm: Intracomm, remote_leader: int, tag: int = 0
    ) -> Intercomm:
        return Intercomm._of(
            creation.create_intercomm(self._live(), local_leader, peer_comm, remote_leader, tag)
        )

    def Create_cart(
        self, dims: Sequence[int], periods: Any = None, reorder: bool = False
    ) -> Cartcomm:
        grid = Grid(dims, periods)
        state = self._first("Create_cart", grid.size, f"dims={grid.dims}, periods={grid.periods}")
        if state is not None:
            state.topology = grid.around(state.local, state.rank)
        return Cartcomm._of(state)

    def Create_graph(
        self, index: Sequence[int], edges: Sequence[int], reorder: bool = False
    ) -> Graphcomm:
        index, edges = self._ends(index, edges), list(map(int, edges))
        state = self._first("Create_graph", len(index), f"index={index}, edges={edges}")
        if state is not None:
            own = edges[[0, *index][state.rank] : index[state.rank]]
            state.topology = Topology(mpi.GRAPH, state.local, own, own, (index, edges))
        return Graphcomm._of(state)

    def Create_dist_graph_adjacent(
        self,
        sources: Any,
        destinations: Any,
        sourceweights: Any = None,
        destweights: Any = None,
        info: Info = INFO_NULL,
        reorder: bool = False,
    ) -> Distgraphcomm:
        inward, outward = (
            [] if ranks is None else list(ranks) for ranks in (sources, destinations)
        )
        weights = _weights(sourceweights, len(inward)), _weights(destweights, len(outward))
        return self._dist_graph(inward, outward, None if None in weights else weights)

    def Create_dist_graph(
        self,
        sources: Any,
        degrees: Any,
        destinations: Any,
        weights: Any = None,
        info: Info = INFO_NULL,
        reorder: bool = False,
    ) -> Distgraphcomm:
        comm, given = self._live(), _weights(weights, len(destinations))
        starts = [s for s, degree in zip(sources, degrees, strict=True) for _ in range(degree)]
        own = list(zip(starts, destinations, given or [1] * len(starts), strict=True))
        edges = list(
            itertools.chain(*creation.allgather(comm, "Create_dist_graph", own)[1].values())
        )
        inward, outward = ([edge for edge in edges if edge[end] == comm.rank] for end in (1, 0))
        found = None if given is None else ([e[2] for e in inward], [e[2] for e in outward])
        return self._dist_graph([e[0] for e in inward], [e[1] for e in outward], found)

    def Cart_map(self, dims: Sequence[int], periods: Any = None) -> int:
        rank = self._live().rank
        return rank if rank < Grid(dims, periods).size else mpi.UNDEFINED

    def Graph_map(self, index: Sequence[int], edges: Sequence[int]) -> int:
        rank = self._live().rank
        return rank if rank < len(self._ends(index, edges)) else mpi.UNDEFINED

    Spawn = Spawn_multiple = refusing("Spawn", "new processes")
    Accept = Connect = refusing("Accept or Connect", "connecting to other jobs")

    def _ends(self, index: Sequence[int], edges: Sequence[int]) -> list[int]:
        """mpi4py also takes an index with a 0 in front."""
        has_zero = len(index) == len(self._live().local) + 1 and index[0] == 0
        return list(map(int, index[has_zero:]))

    def _first(self, name: str, count: int, agreed: str) -> CommState | None:
        comm = self._live()
        if count > len(comm.local):
            fail("ERR_ARG", f"{name}({agreed}) needs {count} ranks, and has {len(comm.local)}")
        return creation.split(comm, name, 0 if comm.rank < count else mpi.UNDEFINED, 0, agreed)

    def _dist_graph(self, inward: list[int], outward: list[int], weights: Any) -> Distgraphcomm:
        comm, name = self._live(), "Create_dist_graph_adjacent"
        topology = Topology(mpi.DIST_GRAPH, comm.local, inward, outward, weights)
        serial, edges = creation.allgather(comm, name, (topology.inward, topology.outward))
        topology.compare_edges([edges[member] for member in comm.local], comm.rank)
        state = creation.child(comm, name, (serial, None), comm.local)
        state.topology = topology
        return Distgraphcomm._of(state)

    def _as_communicator(self, trace: Trace | None) -> Communicator:
        """For `collectives.mpi.from_mpi4py`."""
        state = self._live()
        token = ambient_world.set(state.session.outer_world or current_world())
        try:
            world = init(trace=trace)
        finally:
            ambient_world.reset(token)
        # As on MPI, COMM_WORLD gives the world itself, whose calls match those of `init()`.
        is_whole = state.predefined == "COMM_WORLD" and len(state.local) == world.size
        return world if is_whole else world.group(state.local)


def _weights(given: Any, count: int) -> list[int] | None:
    if given is None or (isinstance(given, int) and given == mpi.UNWEIGHTED):
        return None
    weights = [] if isinstance(given, int) else list(given)
    if len(weights) != count:
        raise ValueError(f"expecting {count} weights, got {len(weights)}")
    return weights


class Topocomm(Intracomm, NeighborCollectives):
    _kind = 0  # any

    def __new__(cls, comm: Comm | None = None, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls, comm)
        if self and (not self.is_topo or cls._kind not in (0, self.topology)):
            raise TypeError(f"this communicator lacks the topology of a {cls.__name__}")
        return self

    @property
    def _topology(self) -> Topology:
        topology: Topology = self._live().topology
        return topology

    inedges = property(lambda self: list(self._topology.inward))
    outedges = property(lambda self: list(self._topology.outward))
    inoutedges = property(lambda self: (self.inedges, self.outedges))
    indegree = property(lambda self: len(self.inedges))
    outdegree = property(lambda self: len(self.outedges))
    degrees = property(lambda self: (self.indegree, self.outdegree))

    def neighbor_allgather(self, sendobj: Any) -> list[Any]:
        return exchange(self._live(), "neighbor_allgather", {None: sendobj}, self._topology.sources)

    def neighbor_alltoall(self, sendobj: Any) -> list[Any]:
        sent = by_destination(sendobj, self._topology.dests)
        return exchange(self._live(), "neighbor_alltoall", sent, self._topology.sources)


class Cartcomm(Topocomm):
    _kind = mpi.CART

    @property
    def _grid(self) -> Grid:
        grid: Grid = self._topology.details
        return grid

    def Get_dim(self) -> int:
        return len(self._grid.dims)

    def Get_topo(self) -> tuple[list[int], list[int], list[int]]:
        return list(self._grid.dims), list(self._grid.periods), self._grid.coords(self._live().rank)

    dim = ndim = property(Get_dim)
    topo = property(Get_topo)
    dims = property(lambda self: self.topo[0])
    periods = property(lambda self: self.topo[1])
    coords = property(lambda self: self.topo[2])

    def Get_cart_rank(self, coords: Sequence[int]) -> int:
        if (rank := self._grid.rank(coords)) == mpi.PROC_NULL:
            fail("ERR_ARG", f"{list(coords)} is outside a grid of {self.dims} that is not periodic")
        return rank

    def Get_coords(self, rank: int) -> list[int]:
        return self._grid.coords(rank)

    def Shift(self, direction: int, disp: int) -> tuple[int, int]:
        return self._grid.shift(self._live().rank, direction, disp)

    def Sub(self, remain_dims: Sequence[Any]) -> Cartcomm:
        kept = [bool(keeps) for keeps, _ in zip(remain_dims, self._grid.dims, strict=True)]
        dims, periods, coords = Cartcomm.Get_topo(self)
        color = tuple(coord for coord, keeps in zip(coords, kept, strict=True) if not keeps)
        state = creation.split(self._live(), "Sub", color, 0, f"remain_dims={kept}")
        assert state is not None
        grid = Grid(list(itertools.compress(dims, kept)), list(itertools.compress(periods, kept)))
        state.topology = grid.around(state.local, state.rank)
        return Cartcomm._of(state)


class Graphcomm(Topocomm):
    _kind = mpi.GRAPH

    def Get_topo(self) -> tuple[list[int], list[int]]:
        index, edges = self._topology.details
        return list(index), list(edges)

    def Get_dims(self) -> tuple[int, int]:
        return len(self.index), len(self.edges)

    def Get_neighbors(self, rank: int) -> list[int]:
        self._live().peer(rank, "rank")
        index, edges = self.Get_topo()
        return edges[[0, *index][rank] : index[rank]]

    def Get_neighbors_count(self, rank: int) -> int:
        return len(self.Get_neighbors(rank))

    topo, dims = property(Get_topo), property(Get_dims)
    index, edges = property(lambda self: self.topo[0]), property(lambda self: self.topo[1])
    nnodes, nedges = property(lambda self: self.dims[0]), property(lambda self: self.dims[1])
    neighbors, nneighbors = Topocomm.inedges, Topocomm.indegree


class Distgraphcomm(Topocomm):
    _kind = mpi.DIST_GRAPH

    def Get_dist_neighbors_count(self) -> tuple[int, int, bool]:
        return self.indegree, self.outdegree, self._topology.details is not None

    def Get_dist_neighbors(self) -> tuple[list[int], list[int], Any]:
        return self.inedges, self.outedges, self._topology.details


CLASSES["Intracomm"] = Intracomm
Comm._define("COMM_NULL")
COMM_SELF = Intracomm._define("COMM_SELF", State())
Intracomm._define("COMM_WORLD", State())
