"""Each example runs in both of the ways that its docstring shows."""

import re
import sys

import pytest

from tests.support.mpi import ROOT, run_to_end


@pytest.mark.parametrize(
    ("name", "alone", "together"),
    [
        ("weight_slices", r"rank 4 holds \(16, 32\)", "the result equals numpy's"),
        ("scatter_update", "calls: all_to_all", "the parameter and the result equal numpy's"),
        ("split_embedding", r"table .* \[4, 8\] .* 30x1", r"loss -?\d+\.\d+"),
        ("two_stage_pipeline", "w1 .* 96x4", r"losses( \d\.\d+){4}"),
        ("paddle_annotations", "x .* 0x4", "the sum equals numpy's"),
    ],
)
def test_example_runs(name, alone, together):
    script = ROOT / "examples" / f"{name}.py"
    [size] = re.findall(r"fakehccl run -n (\d+)", script.read_text())
    for launcher, printed in ([], alone), (["-m", "fakehccl", "run", "-n", size], together):
        done = run_to_end([sys.executable, *launcher, script])
        assert done.returncode == 0, done.stderr
        assert re.search(printed, done.stdout), done.stdout
