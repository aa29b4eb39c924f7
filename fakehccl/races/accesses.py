"""What a rank can do to a path, which of those conflict, and how a race is worded."""

from __future__ import annotations

import enum
import os
from dataclasses import dataclass

from collectives._checks.waivers import how_to_waive
from collectives._diagnostics.callsite import NOWHERE, Site
from collectives._diagnostics.format import format_table
from collectives.errors import RaceError
from fakehccl.races.paths import is_ignored

Stack = tuple[Site, ...]
"""The innermost few lines of the user's code."""


class Kind(enum.Enum):
    READ = "reads"
    WRITE = "writes"
    UPDATE = "writes into"
    """Opened without truncation. Ranks may each fill their own part of one file."""
    LOCKED_WRITE = "has open for writing"
    """By a library that locks the file, and fails if another process has it open."""
    APPEND = "appends to"
    REMOVE = "removes"
    MAKE = "makes the folder"
    TEST = "tests for"
    """Where the answer decides whether the rank makes or removes it."""
    BRANCH = "branches on"
    """A test for the path that decides whether the rank calls a collective."""


_USES = (Kind.READ, Kind.WRITE, Kind.UPDATE, Kind.LOCKED_WRITE, Kind.APPEND)
CONFLICTS = {
    Kind.READ: (Kind.WRITE, Kind.UPDATE, Kind.LOCKED_WRITE),
    # Two writes are compared by their contents.
    Kind.WRITE: (Kind.READ, Kind.UPDATE, Kind.LOCKED_WRITE, Kind.APPEND, Kind.REMOVE),
    Kind.UPDATE: (Kind.READ, Kind.WRITE, Kind.LOCKED_WRITE, Kind.REMOVE),
    Kind.LOCKED_WRITE: (*_USES, Kind.REMOVE),
    Kind.APPEND: (Kind.WRITE, Kind.LOCKED_WRITE, Kind.REMOVE),
    Kind.REMOVE: _USES,
}


@dataclass(slots=True, eq=False)
class Access:
    rank: int
    kind: Kind
    path: str
    stack: Stack
    epoch: int
    phase: int
    """How many times the rank had initialised a framework's world, which all do together."""
    digest: bytes | None = None
    """Of what a write left in the file. It is taken only if another write is unordered with it."""

    @property
    def site(self) -> Site:
        """The innermost line that is not in an installed package, if there is one."""
        own = (site for site in self.stack if not is_ignored(site[0]))
        return next(own, self.stack[0] if self.stack else NOWHERE)


def race_error(first: Access, second: Access) -> RaceError:
    kinds = {first.kind, second.kind}
    if Kind.BRANCH in kinds:
        harm = "the ranks may get different answers, and then only some call the collective"
        remedy = "Test on one rank and broadcast the answer, or call the collective either way"
    elif Kind.TEST in kinds:
        harm = "both may pass the test, and the second to act then fails"
        remedy = "Act on one rank only, or pass exist_ok=True or the like"
    elif Kind.MAKE in kinds and Kind.REMOVE not in kinds:
        harm = "the folder may not be there yet"
        remedy = "Call os.makedirs(folder, exist_ok=True) on every rank, or a barrier after it"
    elif Kind.REMOVE in kinds:
        harm = "it may be removed while the other rank uses it"
        remedy = "Put a barrier between the two"
    elif Kind.LOCKED_WRITE in kinds:
        harm = "the second to open the file may find it locked, missing or half written"
        remedy = "Write on one rank only, and close the file before a barrier"
    elif Kind.READ in kinds:
        harm = "the reader may find the file missing, old or half written"
        remedy = "Put a barrier between the two"
    else:
        harm = "the file may end up with either rank's contents, or a mix of them"
        remedy = "Write on one rank only, or give each rank a path of its own"
    rows = {(f"{a.kind.value} {_shown(a.path)}", a.site): list[int]() for a in (first, second)}
    for access in (first, second):
        rows[f"{access.kind.value} {_shown(access.path)}", access.site].append(access.rank)
    low, high = sorted((first.rank, second.rank))
    path = _shown(min(first.path, second.path, key=len))
    return RaceError(
        f"ranks {low} and {high} race on {path}\n{format_table(rows)}\n"
        f"Nothing orders the two, so on hardware {harm}. {remedy}.\n{how_to_waive('files')}"
    )


def _shown(path: str) -> str:
    try:
        return repr(path.removeprefix(os.getcwd() + os.sep))
    except FileNotFoundError:
        return repr(path)
