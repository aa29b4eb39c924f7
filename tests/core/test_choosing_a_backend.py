import subprocess
import sys

import pytest

import collectives
import fakehccl
from collectives.mpi import from_mpi4py, to_mpi4py


@pytest.mark.parametrize("variable", ["WORLD_SIZE", "RANK_SIZE", "SLURM_NTASKS"])
def test_peers_without_a_backend_are_refused(monkeypatch, variable):
    monkeypatch.setenv(variable, "1")
    assert collectives.init().size == 1
    monkeypatch.setenv(variable, "8")
    with pytest.raises(RuntimeError, match=f"{variable}=8 says.*mpiexec.*COLLECTIVES_BACKEND"):
        collectives.init()
    monkeypatch.setenv("COLLECTIVES_BACKEND", "fakehccl")
    assert collectives.init().backend == "fakehccl"


def test_the_argument_comes_before_the_variable(monkeypatch):
    monkeypatch.setenv("COLLECTIVES_BACKEND", "nccl")
    assert collectives.init("fakehccl").backend == "fakehccl"
    with pytest.raises(ValueError, match=r"no backend is named 'nccl'.*\['fakehccl', 'mpi'\]"):
        collectives.init()


def test_a_rank_gets_its_own_world_whatever_the_environment_says(monkeypatch):
    monkeypatch.setenv("COLLECTIVES_BACKEND", "mpi")

    def program(comm):
        handle = collectives.init() if comm.rank else comm
        return handle.backend, handle.all_gather(handle.rank).tolist()

    assert fakehccl.run(program, 3) == [("fakehccl", [0, 1, 2])] * 3


def test_mpi4py_is_refused_on_emulated_ranks():
    with pytest.raises(collectives.UnsupportedError, match="runs on 'fakehccl'"):
        fakehccl.run(to_mpi4py, 1)
    with pytest.raises(collectives.UnsupportedError, match=r"call collectives\.init"):
        fakehccl.run(lambda comm: from_mpi4py(None), 1)


def test_emulation_loads_neither_mpi_nor_a_framework():
    program = """
import sys, collectives, collectives.mpi, collectives.kernels, collectives.training, fakehccl
fakehccl.run(lambda comm: comm.barrier(), 2)
print(sorted({"mpi4py", "torch", "mindspore", "pytest", "ml_dtypes"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60) == "[]\n"
