import re
import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.starts_processes

PROGRAM = """\
import signal, sys, threading
import fakehccl

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it

def program(comm):
    try:
        if comm.rank == 2:
            while not print("spinning", flush=True) and sum(range(10**6)): pass
        comm.barrier()
    finally:
        print("unwound", comm.rank)

try:
    fakehccl.run(program, 4, engine=sys.argv[1])
finally:
    print("threads", threading.active_count())
"""


@pytest.mark.parametrize("engine", ["thread", "greenlet", "process"])
def test_ctrl_c_unwinds_every_rank_and_says_where_each_was(engine, tmp_path):
    (tmp_path / "spin.py").write_text(PROGRAM)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "spin.py", engine], cwd=tmp_path, **pipes) as process:
        try:
            assert process.stdout.readline() == "spinning\n"
            process.send_signal(signal.SIGINT)
            stdout, stderr = process.communicate(timeout=60)
        finally:
            process.kill()
    assert sorted(re.findall(r"unwound (\d)", stdout)) == ["0", "1", "2"]
    assert stdout.endswith("threads 1\n")
    assert "KeyboardInterrupt" in stderr
    assert re.search(r"ranks 0-1 +barrier\(\), waiting for ranks 2-3 +spin.py:10", stderr)
    assert re.search(r"rank 2 +running +spin.py:9 +while", stderr)
    assert re.search(r"rank 3 +not started", stderr)


INTERRUPTED_OFTEN = """\
import gc, os, random, signal, time
import fakehccl

def program(comm):
    os.environ["RANK_SET"] = "yes"
    comm.barrier()
    if comm.rank == 0:
        signal.setitimer(signal.ITIMER_REAL, delay, 10)  # Python drops one raised in a gc callback
    while True:
        comm.barrier()

signal.signal(signal.SIGALRM, signal.default_int_handler)
gc.callbacks.append(lambda *details: gc.isenabled() and time.sleep(0))  # this frees the GIL
gc.set_threshold(50)
random.seed(0)
for _ in range(100):
    delay = random.uniform(0.001, 0.005)
    try:
        fakehccl.run(program, 4, engine="thread")
    except KeyboardInterrupt:
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert "RANK_SET" not in os.environ
"""


def test_an_interrupt_may_come_while_thread_ranks_switch():
    argv = [sys.executable, "-c", INTERRUPTED_OFTEN]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
