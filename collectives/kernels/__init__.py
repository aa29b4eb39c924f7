"""Operations on sharded arrays. Each is a rule and numpy functions of shards."""

from collectives.kernels.definition import define
from collectives.kernels.kernel import Kernel
from collectives.kernels.ops.elementwise import add, mul, relu
from collectives.kernels.ops.indexing import embedding_lookup, scatter_update
from collectives.kernels.ops.matmul import matmul
from collectives.kernels.ops.reductions import mean, sum
from collectives.kernels.ops.shapes import reshape, transpose
from collectives.kernels.ops.softmax import softmax, softmax_cross_entropy
from collectives.kernels.report import LayoutReport
from collectives.kernels.rules.rule import StrategyError

__all__ = [
    "Kernel",
    "LayoutReport",
    "StrategyError",
    "add",
    "define",
    "embedding_lookup",
    "matmul",
    "mean",
    "mul",
    "relu",
    "reshape",
    "scatter_update",
    "softmax",
    "softmax_cross_entropy",
    "sum",
    "transpose",
]
