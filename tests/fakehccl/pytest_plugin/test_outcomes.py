"""However a test ends, both backends report it alike."""

import re

import pytest

from tests.fakehccl.pytest_plugin.project import BACKENDS, Project

pytestmark = pytest.mark.starts_processes


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def run(backend, tmp_path_factory):
    return Project(tmp_path_factory.mktemp(backend)).copy_suite("outcomes").run_on(backend)


@pytest.mark.parametrize(
    ("name", "outcome", "words"),
    [
        ("assert", "failed", ["assert [2, 7] == [2, 8]", "At index 1 diff", "on rank 2 of 3"]),
        ("after_a_failure", "passed", []),
        ("all_fail", "failed", ["Also on rank 1: ValueError: odd", "Also on rank 2: the same"]),
        ("wrapped_peer_error", "failed", ["KeyError: 'the cause'", "on rank 2 of 3"]),
        ("call_in_finally", "failed", ["assert 2 != 2", "on rank 2 of 3"]),
        ("mismatch", "failed", ["MismatchError", "float64[5]", "test_outcomes.py:"]),
        ("deadlock", "failed", ["DeadlockError", "test_outcomes.py:"]),
        ("leak", "failed", ["LeakError", "comm.ibarrier()"]),
        ("library_error", "failed", ["LayoutError", "Mesh((0, 2))"]),
        ("exit", "failed", ["SystemExit", "on rank 1 of 3"]),
        ("raises_nothing", "failed", ["DID NOT RAISE", "on rank 1 of 3"]),
        ("warns_on_one_only", "failed", ["DID NOT WARN", "on rank 1 of 3"]),
        ("skip", "skipped", ["not today"]),
        ("skipped_async", "skipped", ["later"]),
        ("skip_hides_no_failure", "failed", ["assert 2 != 2"]),
        ("xfail_marker", "xfailed", ["known"]),
        ("xfail_that_passes", "failed", ["XPASS(strict)"]),
        ("xfail_call", "xfailed", ["known"]),
        ("teardown_hides_no_failure", "failed", ["assert 2 != 2"]),
        ("rank_fixture_fails", "failed", ["in setup", "def broken_setup", "on rank 1 of 3"]),
        ("rank_teardown_fails", "failed", ["in teardown", "on rank 1 of 3"]),
        ("wide_fixture", "error", ["'long_lived' has scope='module'", "remove its scope"]),
        ("property", "failed", ["assert 10 < 10", "n=10", "on rank 2 of 3"]),
        ("property_skips", "skipped", ["no example suits"]),
        ("lazy_draws", "failed", ["'data' draws while the test runs", "st.composite"]),
        ("drawn_function", "failed", ["'function' draws while the test runs"]),
    ],
)
def test_outcome(run, name, outcome, words):
    case = run.cases[f"test_{name}[3ranks]"]
    assert case.outcome == outcome, case.text
    for word in words:
        assert word in case.message + case.text


def test_a_failure_is_never_told_as_a_peers_error(run):
    assert "PeerLostError" not in run.output


def test_the_markers_chip_refuses(run):
    assert re.search("Ascend 910.* float64", run.cases["test_chip[2ranks]"].message)


def test_a_unittest_case_runs_on_every_count(run):
    assert "2 not less than 2" in run.cases["test_unittest"].message


def test_what_cannot_run_on_ranks_does_not_pass(run):
    assert "cannot run an async test" in run.cases["test_async[2ranks]"].message


def test_later_tests_run_at_each_count(run, backend):
    for count in ("1rank", "2ranks", "4ranks"):
        assert run.cases[f"test_last[{count}]"].outcome == "passed"
    largest = run.cases["test_last[5ranks]"]
    if backend == "mpi":
        assert largest.outcome == "skipped"
        assert "needs 5 MPI processes, and this job has 4" in largest.message
    else:
        assert largest.outcome == "passed"


def test_there_is_one_report(run):
    assert run.status == 1
    assert run.output.count("test session starts") == 1
    assert len(re.findall(r"\d+ failed, \d+ passed", run.output)) == 1


def test_every_ranks_output_and_warnings_are_reported(run):
    for rank in range(3):
        assert run.output.count(f"hello from {rank}\n") == 1
    assert "UserWarning: only the last rank says this" in run.output


def test_tracebacks_have_only_the_users_frames(run):
    for name, case in run.cases.items():
        if case.outcome in ("failed", "error"):
            files = re.findall(r"^(\S+\.py):\d+:", case.text, re.MULTILINE)
            assert set(files) <= {"test_outcomes.py"}, name


def test_x_stops_every_rank_at_the_first_failure(project, backend):
    project.write(
        "test_it.py", "@pytest.mark.ranks(2, 3, 4)\ndef test_it(comm): 1 / (comm.rank - 2)"
    )
    run = project.run_on(backend, "-x")
    assert run.outcomes == {"test_it[2ranks]": "passed", "test_it[3ranks]": "failed"}
    assert run.status == 1
    assert "stopping after 1 failures" in run.output
