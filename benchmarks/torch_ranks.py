"""What PyTorch costs on emulated ranks: memory at 64 of them, and time beside torchrun's."""

import os
import re
import runpy
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import fakehccl
from benchmarks.figure import Figure
from collectives import Communicator
from fakehccl.jobs.environment import LOOPBACK, free_port

SCRIPT = str(Path(__file__).parents[1] / "examples" / "torch_transformer.py")


def emulated(size: int) -> list[str]:
    return [sys.executable, "-m", "fakehccl", "run", "-n", str(size), SCRIPT]


def _torchrun(size: int) -> list[str]:
    address = [f"--master-addr={LOOPBACK}", f"--master-port={free_port()}"]
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={size}",
        *address,
        SCRIPT,
    ]


def losses_and_gibibytes(command: list[str]) -> tuple[list[float], float]:
    """The losses that a command prints, and the peak resident memory of its largest process."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        text = output.read()
    if process.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{text}")
    unit = 1 if sys.platform == "darwin" else 1024
    return [float(x) for x in re.findall(r"loss (\S+)", text)], usage.ru_maxrss * unit / 2**30


def losses_of_one_process() -> list[float]:
    """The same model and batches, with no torch.distributed."""
    import torch

    example = runpy.run_path(SCRIPT)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return [loss.item() for loss in example["train"](example["Transformer"]())]


def _seconds(command: list[str]) -> float:
    start = time.perf_counter()
    losses_and_gibibytes(command)
    return time.perf_counter() - start


def _seconds_in_process(size: int) -> float:
    """As under pytest, which has imported torch once for all the tests."""
    from torch.nn.parallel import DistributedDataParallel

    from fakehccl.adapters.torch import distributed

    example = runpy.run_path(SCRIPT)

    def test(comm: Communicator) -> list[object]:
        with distributed(comm):
            model = DistributedDataParallel(example["Transformer"]())
            return list(example["train"](model, comm.rank, comm.size))

    start = time.perf_counter()
    fakehccl.run(test, size)
    return time.perf_counter() - start


def measure() -> list[Figure]:
    if find_spec("torch") is None:
        print("torch_ranks: not measured, as PyTorch is not installed", file=sys.stderr)
        return []
    losses, gibibytes = losses_and_gibibytes(emulated(64))
    pairs = zip(losses, losses_of_one_process(), strict=True)
    error = max(abs(loss / expected - 1) for loss, expected in pairs)
    rounds = [
        (_seconds(_torchrun(4)), _seconds(emulated(4)), _seconds_in_process(4)) for _ in range(3)
    ]
    torchrun, launcher, in_process = map(min, zip(*rounds, strict=True))
    return [
        Figure("DDP transformer on 64 emulated ranks: peak memory", gibibytes, "GiB", 1.5),
        Figure("the same: losses against one process's", error, "relative error", 1e-5),
        Figure("the same on 4 gloo processes under torchrun", torchrun, "s"),
        Figure("the same under `fakehccl run -n 4`, against torchrun", launcher / torchrun, "x", 1),
        Figure("the same as a 4-rank test, against torchrun", in_process / torchrun, "x", 1),
    ]
