"""Wherever a world can be refused, one of the waivers that the error offers is taken."""

import pytest

import collectives
import fakehccl
from fakehccl import RankTableError

# A 910 takes 1, 2, 4 or 8 ranks on a server, and a 310P's world has up to 32.
THREE = fakehccl.RankTable.make(servers=1, devices=3)


def test_a_dry_run_takes_a_waiver():
    with pytest.raises(RankTableError, match='waive="rank-table"'):
        fakehccl.dry_run(lambda comm: comm.size, 33, chip="310P")
    assert fakehccl.dry_run(lambda c: c.size, 33, chip="310P", waive="rank-table").result == 33
    with pytest.raises(collectives.UnsupportedError, match="310P"):  # its other limits still hold
        fakehccl.dry_run(lambda c: c.all_reduce(0.5), 33, chip="310P", waive="rank-table")
    with pytest.raises(ValueError, match="cannot waive 'table'"):
        fakehccl.dry_run(lambda comm: None, 2, waive="table")


def test_a_lone_rank_reads_the_variable(hccl, monkeypatch):
    hccl.rank_table, hccl.chip = THREE, "910"
    monkeypatch.setenv("COLLECTIVES_WAIVE", "rank-table")
    assert (collectives.init().size, hccl.get_local_rank_size()) == (3, 3)
    monkeypatch.delenv("COLLECTIVES_WAIVE")
    with pytest.raises(RankTableError, match="set COLLECTIVES_WAIVE=rank-table"):
        collectives.init()
