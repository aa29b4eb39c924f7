"""`fakehccl trace`: tables and estimates from a trace file."""

from fakehccl.cli.trace.command import add_parser

__all__ = ["add_parser"]
