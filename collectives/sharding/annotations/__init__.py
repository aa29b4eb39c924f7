"""Paddle's `shard_tensor` and `shard_op`. Kernels follow what they annotate."""
