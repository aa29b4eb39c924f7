"""Runs the tensor-parallel MLP on 8 emulated ranks and on 8 MPI processes, and compares bits."""

import hashlib
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

MLP = Path(__file__).with_name("tensor_parallel_mlp.py")


def output_on(backend: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "y.npy")
        launcher = [sys.executable, "-m", "fakehccl", "run", "-n", "8", "--backend", backend]
        if status := subprocess.call([*launcher, "--timeout", "300", MLP, "--save", saved]):
            sys.exit(status)
        return np.load(saved).tobytes()


outputs = {backend: output_on(backend) for backend in ("fakehccl", "mpi")}
for backend, output in outputs.items():
    print(f"SHA-256 on {backend + ':':9} {hashlib.sha256(output).hexdigest()[:32]}")
if outputs["fakehccl"] != outputs["mpi"]:
    sys.exit("The backends differ.")
print("The two backends agree bit for bit.")
