"""An in-process fake of Huawei's HCCL: every rank of a job in one process, moving real data."""

from fakehccl import manage
from fakehccl.emulation import run
from fakehccl.faults import Corrupt, Crash
from fakehccl.hccl.rank_table import RankTable, RankTableError
from fakehccl.hccl.singleton import Hccl
from fakehccl.solo import dry_run

__all__ = ["Corrupt", "Crash", "Hccl", "RankTable", "RankTableError", "dry_run", "manage", "run"]
