"""Forks pytest into ranks before it has read a conftest.py, so that every module loads in each."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import pytest

from collectives import Communicator
from fakehccl.adapters.mpi4py.handles import State
from fakehccl.emulation.processes import run_on_processes
from fakehccl.emulation.settings import RunSettings
from fakehccl.jobs.outcome import choose
from fakehccl.pytest_plugin import options
from fakehccl.pytest_plugin.mpi4py.lockstep import Lockstep

__tracebackhide__ = True

_ONE_PROCESS = {"usepdb": "--pdb", "trace": "--trace", "numprocesses": "-n"}


def run_session(config: pytest.Config, args: Sequence[str]) -> int:
    """Give pytest's exit status."""
    given = config.known_args_namespace
    for name, flag in _ONE_PROCESS.items():
        if getattr(given, name, None):
            raise pytest.UsageError(f"--emulate-mpi runs pytest on every rank; leave out {flag}")
    if given.fakehccl_schedules:
        raise pytest.UsageError(
            "--emulate-mpi runs the session under one seed; leave out --schedules, and run it "
            "once for each --fakehccl-seed"
        )
    capture: Any = config.pluginmanager.get_plugin("capturemanager")
    if capture is not None:
        capture.suspend_global_capture(in_=True)
    try:
        # Each rank's pytest writes to the same cache and temporary folders.
        waived = ["files", *options.waived(config)]
        settings = RunSettings(
            given.emulate_mpi,
            engine="process",
            seed=given.fakehccl_seed,
            chip=options.chip(config),
            waive=waived,
        )
    except ValueError as error:
        raise pytest.UsageError(f"--emulate-mpi: {error}") from None
    args = ["--color=yes"] * sys.stdout.isatty() + list(args)
    results = run_on_processes(settings, partial(_run_rank, config, args))
    if results.failures:
        failure = choose(results.failures)
        print(
            f"\nfakehccl: rank {failure.rank} {failure.summary}\n{failure.details}", file=sys.stderr
        )
        return pytest.ExitCode.TESTS_FAILED
    return int(results.values[0] or max(results.values))


def _run_rank(config: pytest.Config, args: list[str], comm: Communicator) -> int:
    State.warns_of_leaks = False  # a suite that makes warnings errors passes with them on MPI
    if comm.rank:
        with open(os.devnull, "w") as nothing:
            os.dup2(nothing.fileno(), 1)
    plugins = [*(config.invocation_params.plugins or ()), Lockstep()]
    return int(pytest.main(args, plugins))
