"""Suites that were written for `mpiexec pytest --with-mpi`."""

import pytest

from tests.fakehccl.pytest_plugin.project import Project

pytestmark = pytest.mark.starts_processes

NO_LIBRARY = {"MPI4PY_LIBMPI": "/nonexistent/libmpi.so"}

SUITE = """
    from mpi4py import MPI
    comm = MPI.COMM_WORLD
    RANK, SIZE = comm.rank, comm.size

    @pytest.mark.mpi
    def test_rank_read_at_import(from_conftest):
        assert comm.allgather(RANK) == [0, 1, 2] == list(range(from_conftest))

    @pytest.mark.mpi
    def test_one_rank_fails():
        assert RANK != 2, "only here"
        comm.barrier()

    @pytest.mark.mpi
    def test_deadlock():
        comm.recv(source=(RANK + 1) % SIZE)

    @pytest.mark.mpi
    def test_one_rank_leaves_early():
        if RANK:
            comm.bcast(1)

    @pytest.mark.mpi
    def test_leak():
        comm.irecv(source=0)

    @pytest.fixture
    def broken():
        assert RANK != 1

    @pytest.mark.mpi
    def test_broken_fixture(broken):
        comm.barrier()

    @pytest.mark.mpi(min_size=4)
    def test_needs_more(): pass

    @pytest.mark.mpi
    def test_in_step_again(mpi_tmp_path):
        assert comm.allreduce(1) == 3 and len(set(comm.allgather(mpi_tmp_path))) == 1

    @pytest.mark.parallel(nprocs=[1, 2])
    def test_parallel(request):
        assert f"nprocs={MPI.COMM_WORLD.allreduce(1)}" in request.node.name

    @pytest.mark.parallel(4)
    def test_too_parallel(): pass

    @pytest.mark.ranks(4)
    def test_ranks(comm):
        assert MPI.COMM_WORLD.allreduce(1) == 4
"""
CONFTEST = """
    import pytest
    from mpi4py import MPI
    SIZE = MPI.COMM_WORLD.size
    from_conftest = pytest.fixture(lambda: SIZE, name="from_conftest")
"""
RACE = """
    from mpi4py import MPI

    def gather():
        comm = MPI.COMM_WORLD
        return comm.send(comm.rank, 0) if comm.rank else [comm.recv(), comm.recv()]

    @pytest.mark.{0}
    def test_sound():
        assert sum(gather() or [3]) == 3

    @pytest.mark.{0}
    def test_racy():
        assert gather() != [2, 1]
"""


def test_a_suite_runs_unchanged_with_no_mpi_library(tmp_path):
    project = Project(tmp_path).write("test_a.py", SUITE).write("conftest.py", CONFTEST)
    done = project.run("--emulate-mpi", "3", env=NO_LIBRARY)
    assert done.outcomes == {
        "test_rank_read_at_import": "passed",
        "test_one_rank_fails": "failed",
        "test_deadlock": "failed",
        "test_one_rank_leaves_early": "failed",
        "test_leak": "failed",
        "test_broken_fixture": "error",
        "test_needs_more": "skipped",
        "test_in_step_again": "passed",
        "test_parallel[nprocs=1]": "passed",
        "test_parallel[nprocs=2]": "passed",
        "test_too_parallel": "error",
        "test_ranks[4ranks]": "passed",
    }, done.output
    assert (done.status, done.output.count("test session starts")) == (1, 1)
    assert "only here" in done.cases["test_one_rank_fails"].message
    assert "Raised on rank 2 of 3" in done.output
    assert "3 ranks wait in a cycle" in done.cases["test_deadlock"].message
    assert (
        "rank 0     has finished the test's call" in done.cases["test_one_rank_leaves_early"].text
    )
    assert "never completed" in done.cases["test_leak"].text
    assert "--fakehccl-waive requests" in done.output


def test_each_size_of_world_gets_its_own_fixtures_and_unmarked_tests_are_serial(tmp_path):
    source = """
        from mpi4py import MPI

        @pytest.fixture(scope="module")
        def twin():
            comm = MPI.COMM_WORLD.Dup()
            yield comm
            comm.Free()

        def test_serial(twin):
            assert twin.allreduce(1) == 1

        @pytest.mark.parallel([3, 2])
        def test_parallel(twin, request):
            assert f"nprocs={twin.allreduce(1)}" in request.node.name
    """
    done = Project(tmp_path).write("test_a.py", source).run("--emulate-mpi", "3")
    assert list(done.outcomes.values()) == ["passed"] * 3, done.output


@pytest.mark.parametrize(
    ("marker", "flags"), [("mpi", ["--emulate-mpi=3"]), ("ranks(3)", [])], ids=["suite", "marker"]
)
def test_tests_are_searched_and_replayed(tmp_path, marker, flags):
    project = Project(tmp_path).write("test_a.py", RACE.format(marker))
    once = project.run(*flags, env=NO_LIBRARY)
    assert once.status == 0, once.output
    assert "may differ on MPI" in once.output
    done = project.run(*flags, "--explore")
    assert list(done.outcomes.values()) == ["passed", "failed"], done.output
    assert "all 4 explored" in done.output
    assert "--fakehccl-replay=s-0r0t2" in done.output
    assert project.run(*flags, "--fakehccl-replay=s-0r0t2", "-k", "racy").status == 1


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("assert MPI.COMM_WORLD.rank == 0", "rank 1 could not collect test_a.py"),
        (
            "def test_a():\n    if MPI.COMM_WORLD.rank: os._exit(3)\n    MPI.COMM_WORLD.barrier()",
            "rank 1 ended abruptly",
        ),
    ],
    ids=["collection", "crash"],
)
def test_a_rank_that_cannot_go_on_ends_the_session(tmp_path, source, words):
    project = Project(tmp_path).write("test_a.py", f"from mpi4py import MPI\n{source}")
    done = project.run("--emulate-mpi=2")
    assert done.status != 0
    assert words in done.output


def test_a_suite_gets_the_chip_and_refuses_several_schedules(tmp_path):
    source = "import collectives\ndef test_a(): collectives.init().all_reduce(np.float64(1))"
    project = Project(tmp_path).write("test_a.py", source)
    done = project.run("--emulate-mpi=2", "--fakehccl-chip=910")
    assert "Ascend 910 cannot reduce float64" in done.cases["test_a"].message
    done = project.run("--emulate-mpi=2", "--schedules=3")
    assert done.status == pytest.ExitCode.USAGE_ERROR
    assert "leave out --schedules" in done.output
