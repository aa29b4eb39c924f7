"""Runs many ranks in one process, one at a time. It knows nothing of sharding."""
