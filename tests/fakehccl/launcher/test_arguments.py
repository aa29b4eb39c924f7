"""A bad command line gets one line that names the cause, before anything has run."""

import os
import re
import sysconfig

import pytest

from fakehccl import RankTable
from fakehccl.cli.main import COMMANDS
from tests.support.launcher import answers, launch, run, status_of


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "job.py").write_text("raise AssertionError('it ran')")
    (tmp_path / "broken.json").write_text("{")
    (tmp_path / "wide").write_text("localhost", encoding="utf-16")
    RankTable.make(2, 2).save(tmp_path / "table.json")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-n 2", "nothing to run"),
        ("-n 2 -m", "nothing to run"),
        ("-n 2 absent.py", "'absent.py' does not exist"),
        ("-n 2 .", "'.' is not a file"),
        ("-n 2 -m absent.train", "no module named 'absent.train'"),
        ("-n 2 -m job.py", "with no .py"),
        ("-n 2 -m .job", "no module named '.job'"),
        ("-n 0 job.py", "1 or more, not '0'"),
        ("-n two job.py", "1 or more, not 'two'"),
        ("--nnodes 1:2 job.py", "a number of nodes, 1 or more, not '1:2'"),
        ("-n 5000 job.py", "the limit is 4,096"),
        ("-n 9999999 --backend mpi job.py", "262,144"),
        ("-n 2 --timeout 0 job.py", "seconds above 0"),
        ("-n 2 --timeout nan job.py", "seconds above 0"),
        ("-n 2 --timeout 5m job.py", "such as 60, not '5m'"),
        ("-n 2 --backend nccl job.py", "invalid choice: 'nccl'"),
        ("-n 2 --chip H100 job.py", "H100"),
        ("-n 2 --rank-table table.json job.py", "the rank table has 4 ranks"),
        ("--rank-table broken.json job.py", "broken.json"),
        ("--rank-table absent.json job.py", "absent.json"),
        ("--backend mpi --hostfile job.py job.py", "give -n"),
        ("-n 2 --hostfile job.py job.py", "--hostfile is for MPI; add --backend mpi"),
        ("-n 2 --mpiexec-args=-v job.py", "--mpiexec-args is for MPI"),
        ("-n 2 --backend mpi --hostfile absent job.py", "--hostfile absent is not a file"),
        pytest.param(
            "-n 2 --backend mpi --mpiexec absent job.py",
            "--mpiexec absent is not a program",
            marks=pytest.mark.launches_mpi,
        ),
        ("-n 2 --backend mpi --mpiexec-args=' job.py", "No closing quotation"),
    ],
)
def test_bad_command_line(folder, capsys, line, message):
    assert status_of(["run", *line.split()]) == 2
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert last_line.startswith("fakehccl run: error: ")
    assert message in last_line


@pytest.mark.parametrize(
    "line",
    [
        "run -n 2 --see=1 job.py",
        "plan --shape 4 --mesh 2 --src R --dst R --js",
        "trace run.json --al",
        "bench --back=fakehccl",
    ],
)
def test_no_command_takes_an_abbreviated_flag(folder, capsys, line):
    assert status_of(line.split()) == 2
    assert "unrecognized arguments: --" in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--master_port 29501", "--rdzv-endpoint=head:1", "--node_rank 0"])
def test_torchrun_s_flags_for_other_nodes_are_refused_with_the_remedy(folder, capsys, flag):
    assert status_of(["run", "-n", "2", *flag.split(), "job.py"]) == 2
    assert "leave out this flag of torchrun's" in capsys.readouterr().err


def test_help_lists_and_explains_each_command(capsys):
    assert status_of(["--help"]) == 0
    overview = capsys.readouterr().out
    for command in COMMANDS:
        assert re.search(rf"\n    {command}\s", overview)
        assert status_of([command, "--help"]) == 0
        assert capsys.readouterr().out.startswith(f"usage: fakehccl {command} ")


@pytest.mark.starts_processes
def test_with_no_mpiexec_the_error_says_how_to_get_one(folder, capsys, monkeypatch):
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(folder))
    assert status_of(["run", "-n", "2", "--backend", "mpi", "job.py"]) == 2
    assert "pip install mpich" in capsys.readouterr().err


@pytest.mark.launches_mpi
def test_with_no_mpi_library_the_error_says_how_to_get_one(tmp_path):
    env = {**os.environ, "MPI4PY_LIBMPI": str(tmp_path / "absent.so")}
    done = launch(tmp_path, "", n=2, backend="mpi", env=env)
    assert done.returncode == 2
    assert done.stderr.startswith("fakehccl run: error: no MPI library could be loaded")
    assert "pip install mpich" in done.stderr


@pytest.mark.launches_mpi
def test_a_flag_that_mpiexec_refuses_shows_its_complaint(tmp_path):
    done = launch(tmp_path, "", "--mpiexec-args=--no-such-flag", backend="mpi")
    assert done.returncode != 0
    assert "no-such-flag" in done.stderr
    assert "fakehccl: mpiexec ended with status" in done.stderr


@pytest.mark.launches_mpi
def test_a_host_file_saved_on_windows_works_and_one_in_utf16_is_named(folder):
    (folder / "hosts").write_bytes(b"\xef\xbb\xbf# ours\r\nlocalhost\r\n")
    done = launch(folder, "print(comm.size)", "--hostfile", "hosts", n=2, backend="mpi")
    assert answers(done) == [2, 2]
    done = launch(folder, "", "--hostfile", "wide", backend="mpi")
    assert done.returncode == 2
    assert "--hostfile wide is not UTF-8 text" in done.stderr


@pytest.mark.starts_processes
def test_a_missing_submodule_is_named(tmp_path):
    done = run(tmp_path, "-n", 2, "-m", "json.absent")
    assert done.returncode == 1
    assert done.stderr.count("No module named 'json.absent'") == 1
