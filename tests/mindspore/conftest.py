import importlib.util

import pytest

from fakehccl import Hccl
from fakehccl.adapters.mindspore import swap_in

# MindSpore has an environment of its own; elsewhere these modules cannot even be imported.
collect_ignore_glob = [] if importlib.util.find_spec("mindspore") else ["test_*.py"]


@pytest.fixture
def swapped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a failed compile leaves a dump in the working directory
    with Hccl().override(), swap_in():
        yield
