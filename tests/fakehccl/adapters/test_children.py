"""The processes that a rank starts for itself."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fakehccl

VENDORED = """
import multiprocessing, sys

def program(comm):
    child = multiprocessing.get_context("spawn").Process(target=print, args=("child",))
    child.start()
    child.join()
    return child.exitcode

if __name__ == "__main__":
    sys.path += sys.argv[1:]
    import fakehccl
    print(fakehccl.run(program, 1, engine="process"))
"""


@pytest.mark.starts_processes
def test_a_ranks_spawned_child_finds_us_through_the_scripts_path(tmp_path):
    (tmp_path / "job.py").write_text(VENDORED)
    paths = [str(Path(module.__file__).parents[1]) for module in (fakehccl, np)]
    argv = [sys.executable, "-S", "job.py", *paths]  # -S leaves out site-packages
    done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.stdout.split() == ["child", "[0]"], done.stderr
