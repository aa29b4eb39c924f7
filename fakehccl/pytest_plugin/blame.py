"""Chooses, of the exceptions that a test's ranks raised, the one that explains the rest."""

import bdb
import enum
import unittest

import pytest

from collectives import CollectiveError, PeerLostError
from collectives._diagnostics.format import format_ranks
from fakehccl.pytest_plugin.hypothesis import is_rejection
from fakehccl.pytest_plugin.tracebacks import chain_of

_MOST_OTHERS = 4


class Blame(enum.IntEnum):
    """The highest decides the test's outcome."""

    NONE = 0
    CONSEQUENCE = 1
    SKIP = 2
    COLLECTIVE = 3
    HANDLING = 4
    """A call that failed in the `finally` or `except` block of an error of the rank's own."""
    OWN = 5
    EXIT = 6


def blame_for(error: BaseException | None) -> Blame:
    if error is None:
        return Blame.NONE
    if isinstance(error, pytest.exit.Exception | bdb.BdbQuit):
        return Blame.EXIT
    origin = chain_of(error)[-1]  # frameworks wrap our errors in theirs
    if isinstance(error, PeerLostError) or isinstance(origin, PeerLostError):
        return Blame.CONSEQUENCE
    skips = (pytest.skip.Exception, pytest.xfail.Exception, unittest.SkipTest)
    if isinstance(error, skips) or is_rejection(error):
        return Blame.SKIP
    if not isinstance(error, CollectiveError):
        return Blame.OWN
    return Blame.COLLECTIVE if isinstance(origin, CollectiveError) else Blame.HANDLING


def describe_others(summaries: dict[int, str], shown: str) -> str:
    """A line for each group of ranks that failed too, and not just because a peer did."""
    groups: dict[str, list[int]] = {}
    for rank, summary in sorted(summaries.items()):
        groups.setdefault("the same" if summary == shown else summary, []).append(rank)
    lines = [f"Also on {format_ranks(ranks)}: {summary}" for summary, ranks in groups.items()]
    if rest := [rank for ranks in list(groups.values())[_MOST_OTHERS:] for rank in ranks]:
        lines[_MOST_OTHERS:] = [f"Also on {format_ranks(rest)}: other errors"]
    return "\n".join(lines)
