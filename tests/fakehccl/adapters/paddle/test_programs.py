"""Unchanged scripts: on emulated ranks, on MPI, and on Paddle's own gloo."""

import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fakehccl.jobs.environment import free_port
from tests.fakehccl.adapters.paddle.programs import calls, models
from tests.support.launcher import by_rank, fakehccl_run, launch, on_both_backends
from tests.support.mpi import run_to_end

pytestmark = pytest.mark.paddle

# Paddle's gloo has none of the others.
GLOO_CASES = [
    *("all_reduce_SUM", "all_reduce_MAX", "all_reduce_MIN", "all_reduce_PROD", "reduce"),
    *("broadcast", "all_gather", "all_gather_tensor", "gather", "scatter", "objects"),
    "send_and_recv",  # last, as gloo's later collectives in that group hang
]


def results(done, folder, size):
    assert done.returncode == 0, done.stdout + done.stderr
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(size)]


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    known = {}

    def launched(program, size, backend="fakehccl"):
        if (program, backend) not in known:
            folder = tmp_path_factory.mktemp("results")
            done = fakehccl_run("-n", size, "--backend", backend, program.__file__, folder)
            known[program, backend] = done, folder
        return results(*known[program, backend], size)

    return launched


def assert_close(found, expected, label):
    assert found.shape == expected.shape, label
    if found.dtype.kind == "f":
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6, err_msg=str(label))
    else:
        np.testing.assert_array_equal(found, expected, err_msg=str(label))


@pytest.mark.parametrize("name", calls.CASES)
def test_call_gives_what_numpy_does(launched, name):
    for rank, found in enumerate(launched(calls, 3)):
        cases = [case for case in found if case[0] == name]
        assert len(cases) == (4 if rank == 1 else 8)
        for case in cases:
            assert_close(*found[case], (rank, case))


def test_calls_give_what_gloo_does(launched, tmp_path):
    master = f"127.0.0.1:{free_port()}"
    variables = os.environ | {
        **dict.fromkeys(("PADDLE_MASTER", "PADDLE_CURRENT_ENDPOINT"), master),
        "PADDLE_TRAINERS_NUM": "3",
        "PADDLE_DISTRI_BACKEND": "gloo",
        "GLOO_SOCKET_IFNAME": "lo",
    }

    def run_rank(rank):
        script = [sys.executable, calls.__file__, str(tmp_path), *GLOO_CASES]
        return run_to_end(script, env=variables | {"PADDLE_TRAINER_ID": str(rank)})

    with ThreadPoolExecutor(3) as pool:
        done = max(pool.map(run_rank, range(3)), key=lambda done: done.returncode != 0)
    for ours, gloos in zip(launched(calls, 3), results(done, tmp_path, 3), strict=True):
        assert {case[0] for case in gloos} == set(GLOO_CASES)
        for case, (found, _) in gloos.items():
            assert_close(ours[case][0], found, case)


@pytest.mark.launches_mpi
def test_calls_give_the_same_bits_on_mpi(launched):
    for emulated, real in zip(launched(calls, 3), launched(calls, 3, "mpi"), strict=True):
        assert emulated.keys() == real.keys()
        assert [
            case for case in real if real[case][0].tobytes() != emulated[case][0].tobytes()
        ] == []


@pytest.mark.parametrize("name", [model.__name__ for model in models.MODELS])
@on_both_backends
def test_model_trains_to_the_losses_of_one_device(launched, backend, name):
    ranks = launched(models, 6, backend)
    assert len(ranks[0][name][1]) > 1
    for rank, found in enumerate(ranks):
        assert_close(*map(np.array, found[name]), rank)


@pytest.mark.launches_mpi
def test_losses_have_the_same_bits_on_mpi(launched):
    assert launched(models, 6, "mpi") == launched(models, 6)


@on_both_backends
def test_launcher_sets_the_variables_and_names_the_line_of_a_mismatch(tmp_path, backend):
    source = """
        names = "TRAINER_ID TRAINERS_NUM RANK_IN_NODE CURRENT_ENDPOINT TRAINER_ENDPOINTS".split()
        print(*(os.environ["PADDLE_" + name] for name in names), flush=True)
        import paddle
        paddle.distributed.init_parallel_env()
        model = paddle.DataParallel(paddle.nn.Linear(2, 1))
        loss = model(paddle.ones([1, 2]))
        if comm.rank: paddle.distributed.broadcast(loss, 0)
        loss.backward()
    """
    done = launch(tmp_path, source, "--trace", "trace.json", n=2, backend=backend)
    both = "127.0.0.1:6170,127.0.0.1:6171"
    assert by_rank(done.stdout) == {r: [f"{r} 2 {r} 127.0.0.1:{6170 + r} {both}"] for r in (0, 1)}
    assert done.returncode == 1
    where = "MPI" if backend == "mpi" else "emulated ranks"
    assert f"Paddle's backend 'nccl' is served on {where}" in done.stderr
    assert "MismatchError" in done.stderr
    assert "job.py:9  loss.backward()" in done.stderr
    assert "job.py:8  if comm.rank:" in done.stderr
    assert "job.py:6" in (tmp_path / "trace.json").read_text()
