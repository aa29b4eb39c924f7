"""The operators of SyncBatchNorm, which torch has only for devices."""

import functools

import torch
from torch import Tensor

Optional = Tensor | None


def _wide(x: Tensor) -> Tensor:
    """Statistics are kept in float32 at least, as on CUDA."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _other_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.dim() - 2))


def batch_norm_stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_wide(x), _other_dims(x), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    x: Tensor,
    means: Tensor,
    inverse_deviations: Tensor,
    running_mean: Optional,
    running_variance: Optional,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    weights = counts.to(means.dtype)[:, None]
    total = weights.sum()
    mean = (means * weights).sum(0) / total
    squares = ((inverse_deviations**-2 - eps + (means - mean) ** 2) * weights).sum(0)
    for running, new in ((running_mean, mean), (running_variance, squares / (total - 1))):
        if running is not None:
            running.data.copy_((1 - momentum) * running + momentum * new)
    return mean, (squares / total + eps).rsqrt()


def batch_norm_elemt(
    x: Tensor, weight: Optional, bias: Optional, mean: Tensor, inverse_deviation: Tensor, eps: float
) -> Tensor:
    scale = inverse_deviation if weight is None else inverse_deviation * weight
    y = (_wide(x) - _by_channel(mean, x)) * _by_channel(scale, x)
    return (y if bias is None else y + _by_channel(bias, x)).to(x.dtype)


def batch_norm_backward_reduce(
    dy: Tensor, x: Tensor, mean: Tensor, inverse_deviation: Tensor, weight: Optional, *wanted: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    sum_dy = _wide(dy).sum(_other_dims(x))
    sum_dy_centred = (dy * (_wide(x) - _by_channel(mean, x))).sum(_other_dims(x))
    dtype = x.dtype if weight is None else weight.dtype
    weight_gradient = (sum_dy_centred * inverse_deviation).to(dtype)
    return sum_dy, sum_dy_centred, weight_gradient, sum_dy.to(dtype, copy=True)


def batch_norm_backward_elemt(
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    inverse_deviation: Tensor,
    weight: Optional,
    sum_dy: Tensor,
    sum_dy_centred: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    slope = _by_channel(inverse_deviation**2 * sum_dy_centred / total, x)
    centred = dy - _by_channel(sum_dy / total, x) - (_wide(x) - _by_channel(mean, x)) * slope
    scale = inverse_deviation if weight is None else inverse_deviation * weight
    return (centred * _by_channel(scale, x)).to(x.dtype)


@functools.cache
def serve_sync_batch_norm() -> torch.library.Library:
    """The kernels last as long as the result does."""
    library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    for kernel in (
        batch_norm_stats,
        batch_norm_gather_stats_with_counts,
        batch_norm_elemt,
        batch_norm_backward_reduce,
        batch_norm_backward_elemt,
    ):
        library.impl(kernel.__name__, kernel, "CPU")  # type: ignore[no-untyped-call]
    return library
