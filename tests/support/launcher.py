"""Runs `fakehccl run` as a user would, and reads what it prints."""

import json
import re
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from fakehccl.cli.main import main
from fakehccl.jobs.processes import kill_descendants
from tests.support.mpi import run_to_end

RUN = [sys.executable, "-m", "fakehccl", "run"]

# pytest-mpi skips any test whose id is just "mpi".
BACKENDS = [
    pytest.param("fakehccl", id="emulated"),
    pytest.param("mpi", id="on_mpi", marks=pytest.mark.launches_mpi),
]
on_both_backends = pytest.mark.parametrize("backend", BACKENDS)

# On one line, so that a script's own lines count from 2.
PRELUDE = "import json, os, sys, time, numpy as np, collectives; comm = collectives.init()"


def status_of(words):
    """Run a command in this process. argparse exits, whereas handlers return."""
    try:
        return main(words)
    except SystemExit as exit:
        return exit.code


def write(folder, source, name="job.py", prelude=PRELUDE):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(prelude + "\n" + textwrap.dedent(source).lstrip("\n"), encoding="utf-8")
    return path


def fakehccl_run(*words, **options):
    return run_to_end([*RUN, *map(str, words)], **options)


def run(folder, *words, **options):
    return fakehccl_run(*words, cwd=folder, **options)


def launch(folder, source, *flags, n=3, backend="fakehccl", **options):
    write(folder, source)
    return run(folder, "-n", n, "--backend", backend, *flags, "job.py", **options)


def launch_until_timeout(folder, source, *flags, **options):
    """Once all its ranks are under way, the script prints `ready`. A busy machine gets longer."""
    for seconds in (3, 10, 40):
        done = launch(folder, source, "--timeout", seconds, *flags, **options)
        if "ready" in done.stdout:
            break
    return done


@contextmanager
def started(folder, *words, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    argv = [*RUN, *map(str, words)]
    with subprocess.Popen(argv, cwd=folder, text=True, **pipes | options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                kill_descendants(process.pid)
                process.kill()


def by_rank(text):
    """Each rank's lines. Any line without a label is an error."""
    lines = {}
    for line in text.splitlines():
        match = re.fullmatch(r"\[rank (\d+)\] (.*)", line)
        assert match, f"no label on {line[:200]!r}"
        lines.setdefault(int(match[1]), []).append(match[2])
    return lines


def answers(done):
    """What the ranks of a job that went well printed last, as JSON, in rank order."""
    assert done.returncode == 0, done.stderr
    return [json.loads(lines[-1]) for _, lines in sorted(by_rank(done.stdout).items())]


def has_row(text, *cells):
    """Whether a table has a row that starts with the first cell and holds the others."""
    pattern = f"^  {cells[0]}  .*" + ".*".join(map(re.escape, cells[1:]))
    return re.search(pattern, text, re.MULTILINE) is not None


def survivors(folder, seconds=0):
    """The processes still at work in `folder`, as all of a job's are."""
    deadline = time.monotonic() + seconds
    while True:
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.cwd() == str(folder):
                    found.append(process.cmdline())
        if not found or time.monotonic() >= deadline:
            return found
        time.sleep(0.1)
