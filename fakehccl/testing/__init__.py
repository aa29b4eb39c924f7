"""Checks for your own sharded code."""

__all__: list[str] = []
