"""Arrays cut over ranks, and changes of layout that move the least possible data."""

from collectives.sharding.annotations import shard_op, shard_tensor
from collectives.sharding.array import ShardedArray
from collectives.sharding.dist_attr import ProcessMesh
from collectives.sharding.errors import LayoutError
from collectives.sharding.initializers import initialize
from collectives.sharding.layout import Layout
from collectives.sharding.mesh import Mesh
from collectives.sharding.parameter import Parameter
from collectives.sharding.placements import Partial, Replicate, Shard
from collectives.sharding.plan import Plan, plan_redistribution

__all__ = [
    "Layout",
    "LayoutError",
    "Mesh",
    "Parameter",
    "Partial",
    "Plan",
    "ProcessMesh",
    "Replicate",
    "Shard",
    "ShardedArray",
    "initialize",
    "plan_redistribution",
    "shard_op",
    "shard_tensor",
]
