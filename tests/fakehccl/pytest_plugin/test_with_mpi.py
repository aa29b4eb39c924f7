"""What only several pytest processes can get wrong."""

import pytest

from tests.fakehccl.pytest_plugin.project import Project

pytestmark = pytest.mark.launches_mpi

SUM = """
    from mpi4py import MPI
    PROCESS = MPI.COMM_WORLD.rank

    @pytest.mark.ranks(1, 2)
    def test_sum(comm):
        assert comm.all_reduce(1) == comm.size
    """


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("processes")).copy_suite("processes")
    return project.run_on("mpi", "--basetemp=scratch", "--schedules=3")


@pytest.mark.parametrize(
    ("name", "outcome", "words"),
    [
        ("setup_fails[4ranks]", "error", ["no licence here", "Raised on rank 1 of 4"]),
        ("teardown_fails_on_an_idle_process[2ranks]", "error", ["clean up", "on rank 3 of 4"]),
        ("skipped_on_one[4ranks]", "skipped", ["not on this host"]),
        ("timeout[2ranks]", "failed", ["Timeout"]),
        ("subtests[2ranks]", "failed", ["in a subtest"]),
        ("mpi_marker_fails", "failed", ["assert 3 != 3"]),
        ("mpi_marker", "passed", []),
        ("mpi_marker_wants_more", "skipped", ["requires 5 MPI processes"]),
        ("mpi_skip[2ranks]", "skipped", ["does not work under mpi"]),
        ("mpi_xfail", "xfailed", []),
        ("only_one_process_runs_it", "failed", ["process 1 ran it"]),
        ("unmarked", "passed", []),
        ("last[2ranks]", "passed", []),
        ("last[4ranks]", "passed", []),
    ],
)
def test_outcome(run, name, outcome, words):
    assert f"test_{name}" in run.cases, run.output
    case = run.cases[f"test_{name}"]
    assert case.outcome == outcome, case.text
    for word in words:
        assert word in case.message + case.text


def test_only_mpi_runs_ranks_tests_in_the_first_process_order(project):
    project.write("test_it.py", SUM + "\n    def test_plain(): pass")
    project.write(
        "conftest.py",
        """
        def pytest_collection_modifyitems(items):
            from mpi4py import MPI
            if MPI.COMM_WORLD.rank:
                items.reverse()
        """,
    )
    run = project.run("--only-mpi", processes=2)
    assert list(run.outcomes.values()) == ["passed", "passed", "skipped"]
    assert run.status == 0


def test_processes_that_collect_different_tests_are_told_so(project):
    project.write("test_it.py", SUM + "\n    if PROCESS:\n        def test_extra(): pass")
    run = project.run("--with-mpi", processes=2)
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert run.output.count("only rank 1: test_it.py::test_extra") == 1


def test_an_import_error_on_one_process_is_reported(project):
    project.write("test_it.py", SUM + "\n    if PROCESS:\n        import absent_here")
    run = project.run("--with-mpi", processes=2)
    assert run.status == pytest.ExitCode.INTERRUPTED
    assert "No module named 'absent_here'" in run.output
    assert "Raised on MPI process 1" in run.output


def test_a_conftest_that_fails_on_one_process_ends_the_job(project):
    project.write("test_it.py", SUM)
    project.write("conftest.py", "from mpi4py import MPI\nassert MPI.COMM_WORLD.rank == 0, 'here'")
    run = project.run("--with-mpi", processes=2)
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert "AssertionError: here" in run.output
    assert "MPI process 1 stopped: it could not start" in run.output


def test_exit_on_one_process_stops_them_all(project):
    project.write(
        "test_it.py",
        """
        @pytest.mark.ranks(2)
        def test_exit(comm):
            if comm.rank == 1:
                pytest.exit("disk full", returncode=7)
            comm.barrier()

        def test_never(): pass
        """,
    )
    run = project.run("--with-mpi", processes=2)
    assert run.status == 7
    assert "MPI process 1 stopped: Exit: disk full" in run.output
    assert "test_never" not in run.cases


def test_an_interrupt_stops_idle_processes_too(project):
    project.write(
        "test_it.py",
        """
        import signal
        import time
        from mpi4py import MPI

        @pytest.fixture
        def pids():
            return MPI.COMM_WORLD.allgather(os.getpid())

        @pytest.mark.ranks(1)
        def test_interrupted(pids):
            time.sleep(1)  # for the idle process to start waiting
            for pid in reversed(pids):
                os.kill(pid, signal.SIGINT)
            time.sleep(100)

        def test_never(): pass
        """,
    )
    run = project.run("--with-mpi", processes=2)
    assert run.status == pytest.ExitCode.INTERRUPTED, run.output
    assert "KeyboardInterrupt" in run.output
    assert "test_never" not in run.cases


def test_a_peer_left_in_a_call_of_mpi4pys_does_not_hang_the_job(project):
    project.write(
        "test_it.py",
        """
        @pytest.mark.ranks(2)
        def test_raw(comm):
            from mpi4py import MPI
            assert comm.rank != 1
            MPI.COMM_WORLD.Barrier()
        """,
    )
    run = project.run("--with-mpi", "-ofakehccl_mpi_grace=0.5", processes=2)
    assert run.status != 0
    assert "assert 1 != 1" in run.output
    assert "MPI process 1 failed as above" in run.output


@pytest.mark.parametrize(
    ("option", "words"), [("--pdb", "debug on emulated ranks"), ("-n2", "pass pytest -n 0")]
)
def test_what_cannot_work_under_mpiexec_is_refused(project, option, words):
    run = project.write("test_it.py", SUM).run("--with-mpi", option, processes=2)
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert words in run.output


def test_without_mpiexec_there_is_one_process(project):
    run = project.write("test_it.py", SUM).run("--with-mpi")
    assert run.outcomes == {"test_sum[1rank]": "passed", "test_sum[2ranks]": "skipped"}
    assert "run mpiexec -n 2 pytest --with-mpi" in run.cases["test_sum[2ranks]"].message
    assert "skipped 1 of the tests, as this job has too few MPI processes" in run.output


def test_without_a_library_the_error_says_how_to_get_one(project):
    project.write("test_it.py", "@pytest.mark.ranks(2)\ndef test_it(comm): comm.barrier()")
    no_library = {"MPI4PY_LIBMPI": str(project.folder / "libmpi.so")}
    run = project.run("--with-mpi", env=no_library)
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert "pip install mpich" in run.output
    assert "Traceback" not in run.output
    assert project.run(env=no_library).status == 0


def test_mpiexec_without_the_option_says_that_ranks_were_emulated(project):
    project.write(
        "test_it.py", "@pytest.mark.ranks(3)\ndef test_it(comm): assert comm.backend == 'fakehccl'"
    )
    run = project.run("--junitxml=/dev/null", processes=2)
    assert run.status == 0
    assert "add --with-mpi to run them on MPI" in run.output


def test_the_option_outlives_pytest_mpi_when_mpi_pytest_replaces_it(project):
    project.write("mpi-pytest.py", "").write("test_it.py", SUM)
    run = project.run(
        "-pno:pytest_mpi", "-pmpi-pytest", "--with-mpi", "--strict-markers", processes=2
    )
    assert run.outcomes == {"test_sum[1rank]": "passed", "test_sum[2ranks]": "passed"}
    assert "its ranks were emulated" not in run.output


def test_a_project_with_pytest_mpi_alone_keeps_a_report_for_each_process(project):
    project.write(
        "test_it.py",
        """
        from mpi4py import MPI

        @pytest.mark.mpi
        @pytest.mark.parametrize("rank", [MPI.COMM_WORLD.rank])
        def test_theirs(rank): pass
        """,
    )
    run = project.run("--with-mpi", "--junitxml=/dev/null", processes=2)
    assert run.status == 0
    assert run.output.count("test session starts") == run.output.count("1 passed") == 2
