"""What the checks cost the transformer example."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.figure import Figure
from benchmarks.timing import median_seconds
from collectives._checks.waivers import CHECKS

SCRIPT = str(Path(__file__).parents[1] / "examples" / "torch_transformer.py")


def _run(*flags: str) -> None:
    command = [sys.executable, "-m", "fakehccl", "run", "-n", "4", *flags, SCRIPT]
    subprocess.run(command, check=True, capture_output=True)


def measure(rounds: int = 5) -> Iterator[Figure]:
    checked, waived = median_seconds(
        _run, partial(_run, "--waive", ",".join(CHECKS)), rounds=rounds
    )
    work = "DDP transformer on 4 ranks, with every check against none"
    yield Figure(work, checked / waived, "times", at_most=1.15)
