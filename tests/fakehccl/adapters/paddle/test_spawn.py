import numpy as np
import pytest

from tests.support.launcher import on_both_backends, run, survivors, write

pytestmark = pytest.mark.paddle

PRELUDE = "import os, time, paddle, paddle.distributed as dist"

TOTAL = """
    def total(start):
        dist.init_parallel_env()
        dist.all_reduce(x := paddle.to_tensor(start / (3 + dist.get_rank())))
        return x.item(), dist.get_backend(), os.environ["SET_BY_SCRIPT"]

    def attempt(*args, **options):
        try:
            context = dist.spawn(*args, **options)
            while not context.join(0.1):
                pass
            print([queue.get() for queue in context.return_queues])
        except (Exception, SystemExit) as error:
            print(type(error).__name__, error)

    def mismatch():
        dist.init_parallel_env()
        dist.all_reduce(paddle.ones([1 + dist.get_rank()]))

    if __name__ == "__main__":
        os.environ.update(SET_BY_SCRIPT="yes", CUDA_VISIBLE_DEVICES="4,5,6")
        attempt(total, (1,), join=False)
        paddle.set_device("cpu")
        attempt(total, (1,), gpus="0,1", start_method="fork")
        attempt(total, nprocs=3, gpus="0,1")
        attempt(total, ips="127.0.0.1,127.0.0.2")
        attempt(bytes, (2**21,), nprocs=1)
        dist.spawn(mismatch, nprocs=2)
"""


@on_both_backends
def test_spawn(tmp_path, backend):
    write(tmp_path, TOTAL, prelude=PRELUDE)
    done = run(tmp_path, "--backend", backend, "--trace", "trace.json", "job.py")
    three, forks, miscounted, hosts, too_large = done.stdout.splitlines()
    sums = np.cumsum(np.float32([1 / 3, 1 / 4, 1 / 5])).tolist()
    assert three == str([(sums[2], "NCCL", "yes")] * 3)
    if backend == "mpi":
        assert forks.startswith('UnsupportedError start_method="fork" is not served on MPI')
        assert "backend 'nccl' is served on MPI" in done.stderr
    else:
        assert forks == str([(sums[1], "GLOO", "yes")] * 2)
    assert "nprocs=3 and the 2 devices" in miscounted
    assert hosts.startswith("UnsupportedError spawn over several ips")
    assert too_large == "SystemExit 1"
    assert "bytes returned more than its return queue can hold" in done.stderr
    assert done.returncode == 1
    assert "job.py:18  dist.all_reduce(" in done.stderr.partition("MismatchError")[2]
    assert "job.py:4" in (tmp_path / "trace.json").read_text()
    assert "Exception ignored" not in done.stderr
    assert survivors(tmp_path, 5) == []


@pytest.mark.launches_mpi
def test_a_failure_of_mpiexec_ends_the_script(tmp_path):
    write(tmp_path, "dist.spawn(print, nprocs=2); print('went on')", prelude=PRELUDE)
    done = run(tmp_path, "--backend", "mpi", "--mpiexec-args=--no-such-flag", "job.py")
    assert (bool(done.returncode), done.stdout) == (True, "")
    assert "before every rank had finished" in done.stderr


def test_a_waiver_reaches_the_world_that_the_script_spawns(tmp_path):
    write(tmp_path, 'dist.spawn(int, nprocs=33, start_method="fork")', prelude=PRELUDE)
    assert "--waive rank-table" in run(tmp_path, "--chip", "310P", "job.py").stderr
    done = run(tmp_path, "--chip", "310P", "--waive", "rank-table", "job.py")
    assert done.returncode == 0, done.stderr


def test_mpi_needs_a_size_unless_the_script_spawns(tmp_path):
    write(tmp_path, "", prelude="")
    done = run(tmp_path, "--backend", "mpi", "job.py")
    assert done.returncode == 2
    assert "the script spawned none; give -n" in done.stderr
