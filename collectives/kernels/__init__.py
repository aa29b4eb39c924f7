"""Operations on sharded arrays. Each is a rule and numpy functions of shards."""

from collectives.kernels.defined import define
from collectives.kernels.elementwise import add, mul, relu
from collectives.kernels.indexing import embedding_lookup, scatter_update
from collectives.kernels.kernel import Kernel
from collectives.kernels.probabilities import softmax, softmax_cross_entropy
from collectives.kernels.products import matmul
from collectives.kernels.reductions import mean, sum
from collectives.kernels.report import LayoutReport
from collectives.kernels.rule import StrategyError
from collectives.kernels.shaping import reshape, transpose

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
