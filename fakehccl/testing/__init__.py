"""Checks for your own sharded code."""

from fakehccl.testing.checking import check_sharded
from fakehccl.testing.generating import all_layouts, layouts, meshes
from fakehccl.testing.sweeping import check_kernel
from fakehccl.testing.traffic import assert_moves_at_most

__all__ = [
    "all_layouts",
    "assert_moves_at_most",
    "check_kernel",
    "check_sharded",
    "layouts",
    "meshes",
]
