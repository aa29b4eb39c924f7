"""Which world a test gets from `MPI.COMM_WORLD` and from `collectives.init()`."""

import pytest

pytestmark = pytest.mark.starts_processes

BREAKS_ITS_WORLD = """
    import collectives
    from collectives.mpi import from_mpi4py, to_mpi4py
    from mpi4py import MPI

    pytestmark = pytest.mark.mpi

    def test_mismatch():
        comm = collectives.init()
        if comm.rank == 0:
            to_mpi4py(comm)
        comm.all_reduce(np.zeros(comm.rank + 1))

    def test_leak():
        collectives.init().iall_reduce(np.ones(1))

    def test_next():
        comm = collectives.init()
        assert comm.all_reduce(1) == to_mpi4py(comm).allreduce(1) == 2

    def test_waived():
        x = np.ones(1)
        work = collectives.init().iall_reduce(x)
        x += 1
        work.wait()

    @pytest.mark.skipif(MPI.COMM_WORLD.rank == 1, reason="one is enough")
    def test_one_rank_skips(): pass

    def test_breaks_the_sessions_world():
        comm = from_mpi4py(MPI.COMM_WORLD)
        with pytest.raises(collectives.MismatchError):
            comm.all_reduce(np.zeros(comm.rank + 1))

    def test_only_that_stays_broken():
        assert collectives.init().all_reduce(1) == 2
        with pytest.raises(collectives.MismatchError):
            from_mpi4py(MPI.COMM_WORLD).barrier()
    """


@pytest.mark.launches_mpi
def test_comm_world_has_only_the_ranks_of_a_ranks_test(project):
    run = project.copy_suite("comm_world").run("--with-mpi", processes=3)
    assert run.outcomes.pop("test_fails[2ranks]") == "failed", run.output
    assert "assert 2 == 3" in run.cases.pop("test_fails[2ranks]").message
    assert list(run.outcomes.values()) == ["passed"] * 8, run.output


@pytest.mark.parametrize(
    ("option", "processes"),
    [("--emulate-mpi=2", None), pytest.param("--with-mpi", 2, marks=pytest.mark.launches_mpi)],
)
def test_an_error_in_a_test_marked_mpi_does_not_reach_the_next(project, option, processes):
    project.write("test_it.py", BREAKS_ITS_WORLD)
    run = project.run(option, "--fakehccl-waive=buffers", processes=processes)
    assert list(run.outcomes.values()) == ["failed"] * 2 + ["passed"] * 5, run.output
    assert "never waited on" in run.cases["test_leak"].message
    assert "call 1 on the world group (2 ranks)" in run.cases["test_mismatch"].message
