"""Differentiable per-rank code: `shard_map`, and the arrays and the communicator that it gives."""
