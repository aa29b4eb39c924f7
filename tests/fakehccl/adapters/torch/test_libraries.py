"""Unchanged scripts for training libraries must do what they do under torchrun with gloo."""

import json
import os
from pathlib import Path

import pytest

from tests.support.launcher import RUN
from tests.support.mpi import run_to_end
from tests.support.torchrun import torchrun

pytestmark = [pytest.mark.torch, pytest.mark.launches_mpi, pytest.mark.timeout(900)]

SCRIPTS = Path(__file__).with_name("libraries")
OFFLINE = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}


def results(folder, launcher, script, *flags):
    """By library and rank."""
    folder.mkdir()
    argv = [*launcher, SCRIPTS / script, folder, *flags]
    done = run_to_end(list(map(str, argv)), cwd=folder, env=os.environ | OFFLINE, timeout=280)
    assert done.returncode == 0, done.stderr
    return {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}


@pytest.mark.parametrize(
    ("command", "libraries"),
    [
        (["with_accelerate.py"], ["accelerate"]),
        (["with_accelerate.py", "--own-init"], ["accelerate after own init"]),
        (["with_trainer.py"], ["Trainer"]),
        (["with_lightning.py"], ["Fabric", "Lightning"]),
    ],
    ids=["accelerate", "own-init", "trainer", "lightning"],
)
def test_a_library_runs_as_under_torchrun(tmp_path, command, libraries):
    gloo = results(tmp_path / "gloo", torchrun(2), *command)
    emulated = results(tmp_path / "emulated", [*RUN, "-n", 2], *command)
    on_mpi = results(tmp_path / "mpi", [*RUN, "-n", 2, "--backend", "mpi"], *command)
    assert list(gloo) == [f"{library} {rank}" for library in libraries for rank in range(2)]
    assert emulated == on_mpi
    assert list(emulated) == list(gloo)
    for name, found in emulated.items():
        assert found["is_main"] == name.endswith(" 0")
        assert found == gloo[name] | {"values": pytest.approx(gloo[name]["values"], rel=1e-6)}


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork"])
def test_lightning_may_start_its_own_ranks(tmp_path, strategy):
    argv = [*RUN, SCRIPTS / "with_lightning_spawn.py", strategy]
    done = run_to_end(list(map(str, argv)), cwd=tmp_path, env=os.environ | OFFLINE, timeout=280)
    assert done.returncode == 0, done.stderr
    assert "backend 'gloo' is served on emulated ranks" in done.stderr
    # Each of the two steps goes half of the way to the mean of all four values.
    assert float(done.stdout.splitlines()[-1]) == 0.75 * 4
