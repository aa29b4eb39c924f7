"""Runs a function on emulated ranks, for `fakehccl.run` and for tests."""
