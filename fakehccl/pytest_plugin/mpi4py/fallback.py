"""Lets a module of `ranks` tests import `mpi4py.MPI` on a machine with no MPI library."""

from __future__ import annotations

from contextlib import ExitStack

import pytest

from fakehccl.adapters.mpi4py_import import emulating_mpi4py


def collect_again(
    collector: pytest.Collector, report: pytest.CollectReport
) -> pytest.CollectReport:
    """If that is why `report` has failed, keep the stand-in for the rest of the session."""
    signs = ("cannot load MPI library", "libmpi")
    if not any(sign in report.longreprtext for sign in signs) or not isinstance(
        collector, pytest.Module
    ):
        return report
    if b"mark.ranks" not in collector.path.read_bytes() or _TRIED in collector.config.stash:
        return report
    stack = collector.config.stash[_TRIED] = ExitStack()
    collector.config.add_cleanup(stack.close)
    stack.enter_context(emulating_mpi4py())
    again: pytest.CollectReport = collector.ihook.pytest_make_collect_report(collector=collector)
    return again


_TRIED = pytest.StashKey[ExitStack]()
