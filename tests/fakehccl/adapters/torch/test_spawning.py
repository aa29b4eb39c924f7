"""`--fakehccl-spawn`: suites that start their own ranks move over with no rewrite."""

import shutil
from pathlib import Path

import pytest

from tests.fakehccl.pytest_plugin.project import Project

pytestmark = [pytest.mark.torch, pytest.mark.timeout(900)]


def test_a_suite_for_gpus_runs_unchanged(tmp_path):
    shutil.copy(Path(__file__).with_name("suites") / "spawning.py", tmp_path / "test_it.py")
    flags = "--fakehccl-spawn", "--fakehccl-device=cuda", "--fakehccl-waive=shapes"
    run = Project(tmp_path).run(*flags, timeout=800)
    deadlock = run.cases.pop("test_that_deadlocks")
    assert list(run.outcomes.values()) == ["passed"] * 6, run.output
    assert "exited with error code 10" in deadlock.message
    assert "DeadlockError: ranks 0 and 1 wait for each other" in deadlock.text


SENDS_A_TRANSPOSE = """
import pytest
import torch
import torch.distributed as dist


def work(rank, address):
    dist.init_process_group("nccl", address, rank=rank, world_size=2)
    dist.all_reduce(torch.ones(2, 3).T)
    dist.destroy_process_group()


@pytest.mark.parametrize("waived", ["files", "contiguous"])
def test_it(tmp_path, monkeypatch, waived):
    monkeypatch.setenv("COLLECTIVES_WAIVE", waived)
    torch.multiprocessing.start_processes(work, (f"file://{tmp_path}/s",), 2, start_method="fork")
"""


def test_the_variable_waives_a_check(tmp_path):
    (tmp_path / "test_it.py").write_text(SENDS_A_TRANSPOSE)
    run = Project(tmp_path).run("--fakehccl-spawn")
    assert run.outcomes["test_it[contiguous]"] == "passed", run.output
    assert "set COLLECTIVES_WAIVE=contiguous" in run.cases["test_it[files]"].text
