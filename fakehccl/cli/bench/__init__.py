"""`fakehccl bench`: the time and bandwidth of one kind of call, size by size."""

from fakehccl.cli.bench.command import add_parser

__all__ = ["add_parser"]
