"""`engine="process"`: what crosses between processes, and a rank that blocks or dies."""

import fcntl
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import ml_dtypes
import numpy as np
import psutil
import pytest

import collectives
import fakehccl
from collectives import DeadlockError, LeakError, MismatchError, PeerLostError, UnsupportedError
from tests.support.launcher import survivors

run = partial(fakehccl.run, engine="process")


def schedule(path, engine, seed):
    def program(comm):
        def mark():
            with open(path, "a") as file:
                file.write(str(comm.rank))

        for _ in range(2):
            mark()
            comm.all_reduce(1)
        work = comm.isend(1, (comm.rank + 1) % comm.size)
        mark()
        comm.recv((comm.rank - 1) % comm.size, like=1)
        while not work.done():
            mark()
        work.wait()
        comm.split(comm.rank % 2).barrier()
        mark()

    path.write_text("")
    fakehccl.run(program, 4, engine=engine, seed=seed)
    return path.read_text()


@pytest.mark.starts_processes
@pytest.mark.parametrize("seed", [None, 0, 1, -1])
def test_a_seed_gives_the_schedule_that_it_gives_on_threads(tmp_path, seed):
    assert schedule(tmp_path / "log", "process", seed) == schedule(tmp_path / "log", "thread", seed)


@pytest.mark.starts_processes
def test_arrays_of_any_size_and_dtype_arrive_whole():
    def block(rank, count, dtype):
        return ((np.arange(count) + rank) % 7).astype(dtype)

    cases = [(n, d) for n in (0, 3, 2**13 + 1, 2**20) for d in (np.int16, ml_dtypes.bfloat16)]

    def program(comm):
        works = [comm.iall_gather(block(comm.rank, *case)) for case in cases]
        return [work.wait() for work in reversed(works)], comm.all_reduce(np.ones(5 * 2**20)).sum()

    for gathered, total in run(program, 3):
        assert total == 15 * 2**20
        for found, case in zip(reversed(gathered), cases, strict=True):
            assert found.tobytes() == np.concatenate([block(r, *case) for r in range(3)]).tobytes()


@pytest.mark.starts_processes
def test_more_distinct_calls_than_are_remembered():
    def program(comm):
        return [comm.all_reduce(np.ones(n % 1100)).sum() for n in range(1200)]

    assert run(program, 2)[1] == [2 * (n % 1100) for n in range(1200)]


@pytest.mark.starts_processes
def test_a_rank_is_a_process_with_its_own_main_thread():
    seen = []

    def program(comm):
        seen.append(comm.rank)
        signal.signal(signal.SIGALRM, lambda *_: seen.append("alarm"))
        signal.raise_signal(signal.SIGALRM)
        comm.barrier()
        return seen, threading.current_thread() is threading.main_thread()

    assert run(program, 2) == [([rank, "alarm"], True) for rank in range(2)]
    assert seen == []


@dataclass(frozen=True)
class Frozen(Exception):
    code: int


class TwoArguments(OSError):
    def __init__(self, path, why):
        super().__init__(f"{path}: {why}")
        self.path = path


class BadText(Exception):
    def __str__(self):
        return 5


@pytest.mark.parametrize("engine", ["thread", "greenlet", "process"])
def test_awkward_exceptions_come_out_as_themselves(engine):
    class Local(KeyError):
        pass

    errors = [Frozen(3), TwoArguments("x", "gone"), BadText(), Local("k"), OSError(2, "no", "f")]

    def program(comm):
        raise errors[comm.rank] from ValueError("the cause")

    found = fakehccl.run(program, len(errors), engine=engine, return_exceptions=True)
    assert list(map(type, found)) == list(map(type, errors))
    assert (found[0].code, found[1].path, str(found[1])) == (3, "x", "x: gone")
    assert (found[3].args, found[4].filename) == (("k",), "f")
    for error in found:
        assert traceback.extract_tb(error.__traceback__)[-1].line.startswith("raise errors[")
        assert repr(error.__cause__) == "ValueError('the cause')"
    with pytest.raises(Frozen):
        fakehccl.run(program, 1, engine=engine)


@pytest.mark.starts_processes
def test_an_exception_that_cannot_be_pickled_keeps_its_text_and_traceback():
    def program(comm):
        raise KeyError("held", threading.Lock())

    with pytest.raises(RuntimeError, match=r"KeyError: \('held'") as caught:
        run(program, 1)
    text = "".join(traceback.format_exception(caught.value))
    assert 'raise KeyError("held", threading.Lock())' in text
    assert "cannot be pickled (TypeError: cannot pickle '_thread.lock'" in text


@pytest.mark.starts_processes
def test_a_result_that_cannot_be_pickled_is_named():
    with pytest.raises(TypeError, match=r"result of rank 1 .* Communicator .* return plain data"):
        run(lambda comm: comm if comm.rank else None, 2)


@pytest.mark.starts_processes
@pytest.mark.parametrize(
    ("die", "words"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "was killed by signal 9"),
        (os.abort, "was killed by signal 6"),
        (lambda: os._exit(0), "ended abruptly with status 0"),
    ],
)
def test_a_rank_that_dies_has_failed_and_its_peers_go_on(die, words):
    def program(comm):
        if comm.rank == 1:
            die()
        with pytest.raises(PeerLostError, match=words) as caught:
            comm.barrier()
        return caught.value.ranks, int(comm.group([0, 2]).all_reduce(1))

    first, dead, last = run(program, 3, return_exceptions=True)
    assert first == last == ((1,), 2)
    assert isinstance(dead, ChildProcessError)
    assert f"rank 1 {words}" in str(dead)


@pytest.mark.starts_processes
def test_a_rank_that_is_killed_inside_a_call_has_failed():
    def program(comm):
        pids = comm.all_gather(os.getpid())
        if comm.rank == 1:
            os.kill(pids[0], signal.SIGKILL)
            comm.recv(0, like=0, tag=1)
        comm.recv(1, like=0)

    assert list(map(type, run(program, 2, return_exceptions=True))) == [
        ChildProcessError,
        PeerLostError,
    ]


@pytest.mark.starts_processes
def test_traces_faults_chips_output_and_warnings_reach_the_caller(capsys):
    def program(comm):
        print("from", comm.rank)
        warnings.warn(f"on {comm.rank}", FutureWarning, stacklevel=1)
        with pytest.raises(UnsupportedError, match="Ascend 910 "):
            comm.all_reduce(np.float64(1))
        print(comm.all_gather(np.int32(0)).tolist(), file=sys.stderr)
        comm.barrier()

    def outcome(engine):
        trace, faults = collectives.Trace(), [fakehccl.Corrupt(0, 0), fakehccl.Crash(1, 1)]
        with pytest.warns(FutureWarning) as caught:
            errors = fakehccl.run(
                program, 2, engine=engine, trace=trace, chip="910", faults=faults,
                return_exceptions=True,
            )  # fmt: skip
        calls = [([c.kind for c in trace.calls(r)], trace.received_bytes(r)) for r in range(2)]
        texts = [str(warning.message) for warning in caught]
        return [(type(e), str(e)) for e in errors], calls, texts, capsys.readouterr()

    found = outcome("process")
    assert found[1:] == (
        [(["all_gather", "barrier"], 4), (["all_gather"], 4)],
        ["on 0", "on 1"],
        ("from 0\nfrom 1\n", "[1, 0]\n" * 2),
    )
    assert found == outcome("thread")
    with pytest.warns(RuntimeWarning, match="never struck: that rank made 1 calls"):
        run(lambda comm: comm.barrier(), 2, faults=[fakehccl.Crash(1, 5)])


@pytest.mark.starts_processes
def test_the_callers_open_files_are_read_whole_and_lose_no_write(tmp_path):
    (tmp_path / "in").write_text("first\nsecond\n" * 5000)

    def program(comm):
        print(comm.rank, file=log)
        return len(source.read())

    for _ in range(2):
        with open(tmp_path / "in") as source, open(tmp_path / "log", "w") as log:
            print(source.readline().strip(), file=log)
            assert [*run(program, 2), len(source.read())] == [13 * 5000 - 6] * 3
        assert (tmp_path / "log").read_text() == "first\n0\n1\n"


@pytest.mark.starts_processes
def test_a_leak_fails_its_rank():
    with pytest.raises(LeakError, match="rank 1 returned with a Work"):
        run(lambda comm: comm.rank and comm.isend(1, 0) and None, 2)


@pytest.mark.starts_processes
def test_a_rank_that_blocks_outside_a_call_lets_the_others_run(tmp_path):
    queue = multiprocessing.get_context("fork").Queue()

    def program(comm):
        if comm.rank == 2:
            return comm.send(0, 0)
        with open(tmp_path / "lock", "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if comm.rank == 0:  # it holds the lock across a call
                comm.recv(2, like=0)
        return queue.get(timeout=60) if comm.rank == 0 else queue.put("from 1")

    assert run(program, 3) == ["from 1", None, None]


@pytest.mark.starts_processes
def test_a_sleeping_peer_is_no_deadlock_however_long_a_rank_polls(monkeypatch):
    monkeypatch.setattr("fakehccl.runtime.waits.MOST_IDLE_POLLS", 10)
    monkeypatch.setattr("fakehccl.runtime.waits.FEWEST_IDLE_POLLS_EACH", 10)

    def program(comm):
        if comm.rank == 0:
            time.sleep(0.5)
        work = comm.iall_reduce(1)
        while not work.done():
            pass
        return int(work.wait())

    assert run(program, 2) == [2, 2]


@pytest.mark.starts_processes
def test_a_rank_that_waits_for_a_failed_peer_outside_a_call_is_stopped():
    def program(comm):
        assert comm.rank == 0, "the cause"
        while not time.sleep(0.01): pass  # noqa: E701 # fmt: skip

    stopped, failed = run(program, 2, return_exceptions=True)
    assert isinstance(failed, AssertionError)
    assert "5 s after a rank had failed" in str(stopped)
    assert "while not time.sleep" in str(stopped)


@pytest.mark.starts_processes
def test_threads_may_overlap_messages_and_use_groups_of_their_own():
    def program(comm):
        peer, own = 1 - comm.rank, comm.group([0, 1])
        with ThreadPoolExecutor(3) as pool:
            received = pool.submit(comm.recv, peer, like=0)
            pool.submit(lambda: collectives.init().send(10 + comm.rank, peer))
            totals = pool.submit(lambda: [int(own.all_reduce(n)) for n in range(20)])
            gathered = [comm.all_gather(n).tolist() for n in range(20)]
        return int(received.result()), totals.result(), gathered

    doubled, pairs = [2 * n for n in range(20)], [[n, n] for n in range(20)]
    for seed in (None, 4):
        assert run(program, 2, seed=seed) == [(11, doubled, pairs), (10, doubled, pairs)]


@pytest.mark.starts_processes
def test_two_threads_collectives_on_one_communicator_fail_the_rank_with_both_lines():
    def program(comm):
        work = comm.ibarrier()
        with ThreadPoolExecutor(1, "saver") as pool:
            pool.submit(lambda: comm.all_reduce(1))  # nobody reads its error
        work.wait()

    with pytest.raises(MismatchError, match="two threads of rank 0") as caught:
        run(program, 2)
    assert "work = comm.ibarrier()" in str(caught.value)
    assert "pool.submit(lambda: comm.all_reduce(1))" in str(caught.value)


@pytest.mark.starts_processes
def test_a_deadlock_in_a_thread_is_reported_after_a_quiet_time():
    def program(comm):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(lambda: comm.recv(1 - comm.rank, like=0))

    with pytest.raises(DeadlockError, match="ranks 0 and 1 wait for each other"):
        run(program, 2)


@pytest.mark.starts_processes
def test_a_process_that_a_rank_forks_cannot_make_its_calls():
    def program(comm):
        if (pid := os.fork()) == 0:
            try:
                comm.barrier()
            except UnsupportedError as error:
                os._exit(7 * ("the rank's own process" in str(error)))
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), int(comm.all_reduce(1))

    assert run(program, 2) == [(7, 2)] * 2


@pytest.mark.starts_processes
@pytest.mark.starts_processes
def test_runs_may_start_from_the_threads_of_a_pool():
    def count(comm):
        return int(comm.all_reduce(1))

    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(fakehccl.run, count, size, engine="process") for size in (1, 2)]
    assert [run.result() for run in runs] == [[1], [2, 2]]


@pytest.mark.starts_processes
def test_runs_nest_across_engines():
    def outer(comm, engine):
        inner = fakehccl.run(lambda c: int(collectives.init().all_reduce(1)), 3, engine=engine)
        return int(collectives.init().all_reduce(inner[0]))

    for around, inside in [("process", "process"), ("process", "thread"), ("thread", "process")]:
        assert fakehccl.run(outer, 2, args=(inside,), engine=around) == [6, 6]


@pytest.mark.starts_processes
def test_a_run_leaves_no_process_or_descriptor():
    def program(comm):
        comm.all_reduce(np.ones(2**16))
        return subprocess.Popen(["sleep", "600"], start_new_session=True).pid

    own = psutil.Process()
    run(program, 1)
    before = own.num_fds(), own.children(recursive=True)
    pids = run(program, 3)
    assert not any(map(psutil.pid_exists, pids))
    assert (own.num_fds(), own.children(recursive=True)) == before


@pytest.mark.starts_processes
def test_ranks_do_not_outlive_a_caller_that_is_killed(tmp_path):
    source = """if True:
        import fakehccl, os, time
        def program(comm):
            os.system("setsid sleep 600 &")
            comm.barrier()
            print("ready", flush=True)
            time.sleep(600)
        fakehccl.run(program, 2, engine="process")
    """
    argv = [sys.executable, "-c", source]
    with subprocess.Popen(argv, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"ready")
        process.kill()
    assert survivors(tmp_path, seconds=30) == []


@pytest.mark.starts_processes
def test_a_rank_that_sleeps_is_not_signalled_for_its_stacks():
    """The dump reads other threads' frames while they change, which can crash the process."""

    def program(comm):
        signals = []
        signal.signal(signal.SIGURG, lambda *_: signals.append(1))
        time.sleep(0.3)
        comm.barrier()
        return signals

    assert fakehccl.run(program, 2, engine="process") == [[], []]
