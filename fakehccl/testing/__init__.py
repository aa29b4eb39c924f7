"""Checks for your own sharded code."""

from fakehccl.testing.checking import check_sharded
from fakehccl.testing.generating import all_layouts, layouts, meshes

__all__ = ["all_layouts", "check_sharded", "layouts", "meshes"]
