"""Checks for your own sharded code."""

from fakehccl.testing.generators import all_layouts, layouts, meshes
from fakehccl.testing.gradients import check_gradients
from fakehccl.testing.kernels import check_kernel
from fakehccl.testing.sharded import check_sharded
from fakehccl.testing.traffic import assert_moves_at_most

__all__ = [
    "all_layouts",
    "assert_moves_at_most",
    "check_gradients",
    "check_kernel",
    "check_sharded",
    "layouts",
    "meshes",
]
