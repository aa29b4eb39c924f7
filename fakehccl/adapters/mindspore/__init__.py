"""Real MindSpore, with fakehccl in place of HCCL."""

from fakehccl.adapters.mindspore.matching import compile_ranks
from fakehccl.adapters.mindspore.swapping import swap_in

__all__ = ["compile_ranks", "swap_in"]
