"""Chooses, of the exceptions that a test's ranks raised, the one that explains the rest."""

import bdb
import enum
import unittest

import pytest

from collectives import CollectiveError, PeerLostError


class Blame(enum.IntEnum):
    """The highest decides the test's outcome."""

    NONE = 0
    CONSEQUENCE = 1
    SKIP = 2
    COLLECTIVE = 3
    OWN = 4
    EXIT = 5


def blame_for(error: BaseException | None) -> Blame:
    if error is None:
        return Blame.NONE
    if isinstance(error, pytest.exit.Exception | bdb.BdbQuit):
        return Blame.EXIT
    if _follows_lost_peer(error):
        return Blame.CONSEQUENCE
    if isinstance(error, pytest.skip.Exception | pytest.xfail.Exception | unittest.SkipTest):
        return Blame.SKIP
    return Blame.COLLECTIVE if isinstance(error, CollectiveError) else Blame.OWN


def _follows_lost_peer(error: BaseException) -> bool:
    """Frameworks wrap our errors in theirs, so the start of the chain is what counts."""
    seen = {id(error)}
    while (earlier := error.__cause__ or error.__context__) and id(earlier) not in seen:
        if isinstance(error, PeerLostError) and isinstance(earlier, CollectiveError):
            break
        seen.add(id(earlier))
        error = earlier
    return isinstance(error, PeerLostError)
