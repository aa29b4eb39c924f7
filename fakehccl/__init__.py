"""An in-process fake of Huawei's HCCL: every rank of a job in one process, moving real data."""

from fakehccl.emulation import run
from fakehccl.faults import Corrupt, Crash
from fakehccl.solo import dry_run

__all__ = ["Corrupt", "Crash", "dry_run", "run"]
