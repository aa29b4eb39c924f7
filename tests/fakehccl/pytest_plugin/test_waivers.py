"""Waivers for a whole session."""

import pytest

pytestmark = pytest.mark.starts_processes

CHANGES_ITS_INPUT = """
    import numpy as np

    @pytest.mark.ranks(2)
    def test_it(comm):
        x = np.ones(1)
        work = comm.iall_reduce(x)
        x += 1
        work.wait()
    """


@pytest.mark.parametrize(
    "backend", ["emulated", pytest.param("on_mpi", marks=pytest.mark.launches_mpi)]
)
@pytest.mark.parametrize(
    ("args", "env", "outcome"),
    [
        (["--fakehccl-waive=files"], {}, "failed"),
        (["--fakehccl-waive=files,buffers"], {}, "passed"),
        ([], {"COLLECTIVES_WAIVE": "buffers"}, "passed"),
    ],
)
def test_they_apply_to_ranks_tests(project, backend, args, env, outcome):
    project.write("test_it.py", CHANGES_ITS_INPUT)
    if backend == "on_mpi":
        run = project.run("--with-mpi", *args, env=env, processes=2)
    else:
        run = project.run(*args, env=env)
    assert run.outcomes == {"test_it[2ranks]": outcome}
    assert ("BufferModifiedError" in run.output) == (outcome == "failed")


def test_an_unknown_check_is_refused(project):
    run = project.write("test_it.py", CHANGES_ITS_INPUT).run("--fakehccl-waive=buffer")
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert "cannot waive 'buffer'; the checks are" in run.output


def test_the_command_that_replays_a_seed_keeps_them(project):
    run = project.write("test_it.py", CHANGES_ITS_INPUT).run(
        "--fakehccl-waive=files", "--schedules=1"
    )
    assert "pytest --fakehccl-seed=0 --fakehccl-waive=files " in run.output
