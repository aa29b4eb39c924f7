"""What scripts do because they are processes. It must work on both backends."""

import gc
import gzip
import json
import os
import shlex
import signal
import sys
import zipfile

import coverage
import pytest

from fakehccl.launcher.imports import read_imports
from fakehccl.launcher.script import Script
from tests.support.launcher import (
    RUN,
    answers,
    by_rank,
    launch,
    on_both_backends,
    run,
    started,
    survivors,
    write,
)
from tests.support.mpi import run_to_end

UNSET = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"}
ORDER = "print(json.dumps(list({f'layer{i}' for i in range(12)})))"


@pytest.mark.launches_mpi
def test_sets_differ_in_order_between_ranks_and_replay_on_both_backends(tmp_path):
    def orders(*flags, **options):
        return answers(launch(tmp_path, ORDER, *flags, n=2, **{"env": UNSET} | options))

    first, second = orders("--seed", 1)
    assert first != second
    assert orders("--seed", 1, backend="mpi") == [first, second]
    assert orders("--seed", 2) != [first, second]
    first, second = orders(env=UNSET | {"PYTHONHASHSEED": "7"})
    assert first == second


@pytest.mark.starts_processes
@on_both_backends
def test_one_launch_with_many_habits(tmp_path, backend):
    """4,000 arguments, /dev/stdin, torchrun's variables, a main thread, and a hard exit."""
    source = """
        import asyncio, signal
        signal.signal(signal.SIGALRM, lambda *_: rang.append(True))
        rang = []
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        while not rang: time.sleep(0.01)
        names = ["GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_RANK", "TORCHELASTIC_RUN_ID"]
        names += ["TORCH_NCCL_ASYNC_ERROR_HANDLING"]
        found = [len(sys.argv), sys.argv[-1], open("/dev/stdin").read() if comm.rank == 0 else ""]
        print(json.dumps([*found, *map(os.environ.get, names), int(comm.all_reduce(1))]))
        os._exit(0)
    """
    write(tmp_path, source)
    files = [f"data/{os.urandom(24).hex()}.npy" for _ in range(4000)]
    done = run(tmp_path, "-n", 2, "--backend", backend, "job.py", *files, input="one\ntwo\n")
    assert answers(done) == [
        [4001, files[-1], text, "0", "1", str(rank), "none", "1", 2]
        for rank, text in enumerate(["one\ntwo\n", ""])
    ]


@pytest.mark.starts_processes
@on_both_backends
def test_a_hard_exit_with_status_0_has_returned(tmp_path, backend):
    done = launch(tmp_path, "if comm.rank: os._exit(0)\ncomm.barrier()", n=2, backend=backend)
    assert done.returncode == 1
    assert "DeadlockError: rank 0 waits for rank 1, which returned" in done.stderr


@pytest.mark.starts_processes
@on_both_backends
def test_a_library_may_make_calls_from_its_exit_handler(tmp_path, backend):
    (tmp_path / "site" / "pool-1.0.dist-info").mkdir(parents=True)
    library = "import atexit; atexit.register(lambda: comm.rank or comm.send(7, 1))"
    write(tmp_path, library, "site/pool.py")
    env = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    source = "import pool\nprint(comm.recv(0, like=0) if comm.rank else 0)"
    assert answers(launch(tmp_path, source, n=2, backend=backend, env=env)) == [0, 7]


@pytest.mark.starts_processes
@on_both_backends
def test_the_options_apply_to_communicators_from_mpi4py(tmp_path, backend):
    source = """
        from mpi4py import MPI
        from collectives.mpi import from_mpi4py
        for adopted in map(from_mpi4py, (MPI.COMM_WORLD, MPI.COMM_WORLD.Dup())):
            x = np.ones(3, np.float32)
            work = adopted.iall_reduce(x)
            x += 1
            work.wait()
            try:
                adopted.all_reduce(np.ones(1, np.float64))
            except collectives.UnsupportedError as error:
                print("refused" * ("910B" in str(error)))
    """
    flags = "--waive", "buffers", "--chip", "910B", "--trace", "run.json"
    done = launch(tmp_path, source, *flags, n=2, backend=backend)
    assert (done.returncode, done.stdout.count("refused")) == (0, 4)
    events = json.loads((tmp_path / "run.json").read_text())["traceEvents"]
    assert sorted(e["rank"] for e in events if e["name"] == "iall_reduce") == [0, 0, 1, 1]


@pytest.mark.launches_mpi
def test_a_small_send_at_exit_that_nobody_receives_is_only_a_warning(tmp_path):
    source = """
        import atexit
        from mpi4py import MPI
        if comm.rank == 0:
            atexit.register(MPI.COMM_WORLD.send, None, 1)
        print(comm.rank)
    """
    done = launch(tmp_path, source, n=2, backend="mpi")
    assert answers(done) == [0, 1]
    assert "rank 0 sent a message with mpi4py that was never received" in done.stderr


@pytest.mark.starts_processes
@on_both_backends
@pytest.mark.parametrize(
    "error",
    [
        "class Error(Exception):\n    def __str__(self): return 5",
        "import dataclasses\n@dataclasses.dataclass(frozen=True)\nclass Error(Exception): pass",
    ],
    ids=["bad-text", "frozen"],
)
def test_a_rank_that_raised_never_gives_status_0(tmp_path, backend, error):
    done = launch(tmp_path, f"{error}\nif comm.rank: raise Error()", n=2, backend=backend)
    assert done.returncode == 1
    assert by_rank(done.stderr.partition("fakehccl:")[0])[1][-1].startswith("Error")


@pytest.mark.starts_processes
@pytest.mark.parametrize(
    ("redirect", "status", "text"),
    [(">&- <&-", 0, ""), (">/dev/full", 1, "the output could not be written: No space")],
)
@on_both_backends
def test_an_output_that_is_closed_or_full_gives_no_traceback(
    tmp_path, backend, redirect, status, text
):
    write(tmp_path, "print('line'); comm.barrier()")
    command = shlex.join([*RUN, "-n", "2", "--backend", backend, "job.py"])
    done = run_to_end(["sh", "-c", f"{command} {redirect}"], cwd=tmp_path)
    assert done.returncode == status
    assert text in done.stderr
    assert len(done.stderr.splitlines()) == bool(text)


@pytest.mark.launches_mpi
@pytest.mark.parametrize("text", ["", "\ufeff# none yet\r\n \r\n"])
def test_a_host_file_with_no_host_is_refused(tmp_path, text):
    (tmp_path / "hosts").write_text(text, encoding="utf-8")
    done = launch(tmp_path, "print('ran')", "--hostfile", "hosts", backend="mpi")
    assert (done.returncode, done.stdout) == (2, "")
    assert "--hostfile hosts names no host" in done.stderr


@pytest.mark.starts_processes
@on_both_backends
def test_a_launcher_that_is_killed_leaves_no_folder_or_shared_memory(tmp_path, backend):
    source = """
        from multiprocessing import shared_memory
        os.system("setsid sleep 600 >/dev/null 2>&1 &")
        comm.all_reduce(np.ones(2**18))
        memory = shared_memory.SharedMemory(create=True, size=8)
        folder = os.path.dirname(os.environ["RANK_TABLE_FILE"])
        print(json.dumps([folder, f"/dev/shm/{memory.name}"]))
        time.sleep(600)
    """
    write(tmp_path, source)
    words = ["-n", 1, "--backend", backend, "job.py"]
    with started(tmp_path, *words, start_new_session=True) as process:
        paths = json.loads(process.stdout.readline().removeprefix("[rank 0]"))
        assert all(map(os.path.exists, paths))
        os.killpg(process.pid, signal.SIGKILL)
    assert survivors(tmp_path, seconds=30) == []
    assert [path for path in paths if os.path.exists(path)] == []


@pytest.mark.starts_processes
@on_both_backends
def test_a_main_thread_that_sleeps_beside_a_listener_is_no_deadlock(tmp_path, backend):
    source = """
        import threading
        if comm.rank == 0:
            threading.Thread(target=lambda: print(comm.recv(1, like=0))).start()
            time.sleep(4.5)
        comm.barrier()
        if comm.rank == 1: comm.send(7, 0)
    """
    assert answers(launch(tmp_path, source, n=2, backend=backend)) == [7]


@pytest.mark.starts_processes
def test_what_a_script_leaves_open_is_finished_as_under_python(tmp_path):
    source = """
        import gzip, tempfile, zipfile
        archive = zipfile.ZipFile(f"{comm.rank}.zip", "w")
        archive.writestr("a", "kept")
        text = gzip.open(f"{comm.rank}.gz", "wt")
        text.write("kept")
        class Saver:
            def __del__(self):
                print(WHERE)
        saver, WHERE = Saver(), "here"
        scratch = tempfile.TemporaryDirectory(dir="."), tempfile.NamedTemporaryFile(dir=".")
    """
    done = launch(tmp_path, source, n=1)
    assert (done.returncode, done.stdout) == (0, "[rank 0] here\n")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0.gz", "0.zip", "job.py"]
    assert zipfile.ZipFile(tmp_path / "0.zip").read("a") == b"kept"
    assert gzip.decompress((tmp_path / "0.gz").read_bytes()) == b"kept"


@pytest.mark.starts_processes
def test_coverage_sees_each_ranks_lines(tmp_path):
    source = """
        if comm.rank == 0:
            word = "first"
        elif comm.rank == 1:
            word = "second"
        else:
            word = "never"
    """
    script = write(tmp_path, source)
    measure = [sys.executable, "-m", "coverage", "run", "--branch", "--source=.", "-m", "fakehccl"]
    done = run_to_end([*measure, "run", "-n", "2", "job.py"], cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    measured = coverage.Coverage(tmp_path / ".coverage", config_file=False)
    measured.load()
    assert measured.analysis(str(script))[2] == [7]


@pytest.mark.parametrize(
    ("source", "is_shared", "leading"),
    [
        ("'doc'\nimport os\nfrom torch import nn\nx = 1\nimport re", True, ["os", "torch"]),
        ("import os, re\nimport helper\nimport json", True, ["os,", "lightning"]),
        ("def main():\n    import transformers", True, []),
        ("import os\nos.environ['TORCH_LOGS'] = 'all'\nimport torch", False, ["os"]),
        ("import os\nos.environ.setdefault('A', '1')\nimport helper", False, ["os"]),
        ("import numpy\nprint(", False, []),
    ],
)
def test_only_what_cannot_tell_is_imported_ahead(tmp_path, source, is_shared, leading):
    (tmp_path / "helper.py").write_text("import lightning\nprint('loaded')\nimport csv")
    (tmp_path / "job.py").write_text(source)
    found = read_imports(Script.from_file(str(tmp_path / "job.py"), []))
    assert ("torch" in found.shared) == is_shared
    assert [statement.split()[1] for statement in found.leading] == leading


@pytest.mark.parametrize(
    ("source", "is_loaded"),
    [
        ("import os, numpy, torch.distributed", False),
        ("import torch, plain", False),
        ("import torch, trains", True),
        ("import torch\nfrom torch.nn.parallel import DistributedDataParallel", True),
        ("import torch, some_library", True),
        ("import os, torch\nos.environ['A'] = '1'\nimport trains", True),
    ],
)
def test_the_compiler_is_imported_ahead_only_if_it_may_be_used(tmp_path, source, is_loaded):
    (tmp_path / "plain.py").write_text("import torch.nn")
    (tmp_path / "trains.py").write_text("import torch\ndef make(p): return torch.optim.SGD(p)")
    (tmp_path / "job.py").write_text(source)
    found = read_imports(Script.from_file(str(tmp_path / "job.py"), []))
    assert ("torch._dynamo" in found.shared) == is_loaded


@pytest.mark.starts_processes
def test_quick_imports_leave_the_garbage_collector_as_the_program_set_it(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/accelerate.py").write_text("import gc\nWHILE_LOADING = gc.get_threshold()")
    source = """
        import gc, sys
        assert gc.isenabled() and gc.get_threshold() == DEFAULT
        gc.set_threshold(123, 4, 5)
        sys.path.insert(0, "site")
        accelerate = __import__("accelerate")
        assert accelerate.WHILE_LOADING[0] > 123 and gc.get_threshold() == (123, 4, 5)
    """
    write(tmp_path, source.replace("DEFAULT", repr(gc.get_threshold())))
    done = run_to_end([sys.executable, "-m", "fakehccl", "run", "-n", "1", "job.py"], cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
