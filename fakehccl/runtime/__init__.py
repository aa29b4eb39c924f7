"""Runs emulated ranks one at a time, and matches their calls. It knows nothing of sharding."""
