"""How a plain script under mpiexec ends."""

import re

import pytest

from tests.support.mpi import mpiexec

pytestmark = pytest.mark.launches_mpi


@pytest.fixture
def run_script(tmp_path):
    def run(body, size=3):
        header = "import sys, time, collectives\ncomm = collectives.init()\n"
        (tmp_path / "job.py").write_text(header + body)
        return mpiexec(size, "job.py", cwd=tmp_path, timeout=120)

    return run


def test_an_uncaught_exception_ends_the_job_with_its_traceback(run_script):
    done = run_script("""\
try:
    assert comm.rank != 1, "the cause"
    time.sleep(1000 * comm.rank)
    comm.barrier()
finally:
    print("unwound", comm.rank)
""")
    assert done.returncode != 0
    assert done.stderr.count("Traceback") == 1
    assert "AssertionError: the cause\nRaised on rank 1 of 3." in done.stderr
    assert "PeerLostError: rank 1 has failed" in done.stderr
    assert sorted(re.findall(r"unwound (\d)", done.stdout)) == ["0", "1"]


def test_a_leak_is_printed_at_exit_and_sets_the_status(run_script):
    done = run_script("if comm.rank == 2: comm.isend(1, 0)")
    assert done.returncode != 0
    assert "LeakError: rank 2 returned with a Work" in done.stderr
    assert "job.py:3" in done.stderr


@pytest.mark.parametrize("leave", ["sys.exit()", "MPI.Finalize(); sys.exit()"])
def test_a_rank_that_leaves_early_is_named(run_script, leave):
    done = run_script(f"from mpi4py import MPI\nif comm.rank == 0: {leave}\ncomm.barrier()")
    assert done.returncode != 0
    assert "DeadlockError: ranks 1-2 wait for rank 0, which returned" in done.stderr


def test_a_job_that_catches_its_errors_ends_cleanly(run_script):
    done = run_script("""\
try:
    comm.rank and comm.barrier()
except collectives.DeadlockError:
    print(comm.group([1, 2]).all_reduce(comm.rank))
comm.close()
""")
    assert (done.returncode, done.stdout.count("3"), done.stderr) == (0, 2, "")
