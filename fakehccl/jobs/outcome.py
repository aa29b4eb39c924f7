"""How a job ends: its exit status, and the one report of why."""

from __future__ import annotations

import signal
import traceback
from collections.abc import Sequence
from types import TracebackType
from typing import NamedTuple

from collectives._diagnostics.callsite import NOWHERE, Site, format_site, site_of_raise, source_text
from collectives._diagnostics.format import format_error, format_ranks, format_table, group_rows
from collectives.errors import CollectiveError, PeerLostError
from fakehccl.jobs.console import STDERR, Console
from fakehccl.runtime.world import Interrupt

TIMED_OUT = 124  # as timeout(1) has it

SECONDS_AFTER_FAILURE = 5.0
"""How long the other ranks get to notice that one has failed, and to clean up."""


class Stop(Interrupt):
    """Ends the whole job for a reason that is no rank's exception."""

    def __init__(self, reason: str, status: int | None, *, shows_ranks: bool = True) -> None:
        """With no `status`, the job's is that of the rank which failed."""
        super().__init__(reason)
        self.status, self.shows_ranks = status, shows_ranks

    def describe(self, whereabouts: str) -> str:
        return f"{self}\n{whereabouts}" if whereabouts and self.shows_ranks else str(self)

    @classmethod
    def at_timeout(cls, seconds: float) -> Stop:
        return cls(f"timed out after {seconds:g} s", TIMED_OUT)

    @classmethod
    def by_signal(cls, signum: int) -> Stop:
        return cls(f"interrupted by {signal.Signals(signum).name}", 128 + signum)

    @classmethod
    def after_failure(cls) -> Stop:
        return cls(f"stopped the job {SECONDS_AFTER_FAILURE:g} s after a rank had failed", None)

    @classmethod
    def after_crash(cls) -> Stop:
        return cls("stopped the other ranks", None)

    @classmethod
    def by_debugger(cls, rank: int) -> Stop:
        return cls(f"the debugger was quit on rank {rank}", 1, shows_ranks=False)


class Failure(NamedTuple):
    """One rank's end, as plain data that can travel between processes."""

    rank: int
    status: int
    summary: str
    details: str = ""
    site: Site = NOWHERE
    is_verdict: bool = False
    """It is a `CollectiveError`, which several ranks may raise for one cause."""
    is_consequence: bool = False

    @classmethod
    def of(cls, rank: int, error: BaseException) -> Failure:
        site = site_of_raise(error.__traceback__)
        if isinstance(error, SystemExit):
            message = "" if isinstance(error.code, int) else f"{error.code}\n"
            return cls(rank, exit_status(error), f"exited with {error.code!r}", message, site)
        return cls(
            rank,
            status=1,
            summary=f"raised {format_error(error)}",
            details=format_traceback(error),
            site=site,
            is_verdict=isinstance(error, CollectiveError),
            is_consequence=isinstance(error, PeerLostError),
        )

    @classmethod
    def of_process(cls, rank: int, returncode: int) -> Failure:
        """For a process that ended without a word."""
        if returncode < 0:
            name = signal.strsignal(-returncode)
            return cls(rank, 128 - returncode, f"was killed by signal {-returncode} ({name})")
        return cls(rank, returncode or 1, f"ended abruptly with status {returncode}")


def describe_script(site: Site) -> str:
    """Where a script was that ran outside any rank."""
    return "" if site == NOWHERE else f"The script was at {format_site(site)}  {source_text(site)}"


def exit_status(exit: SystemExit) -> int:
    if not isinstance(exit.code, int):
        return 0 if exit.code is None else 1
    return exit.code % 256 or int(exit.code != 0)  # 256 must not pass for success


def report(console: Console, failures: Sequence[Failure], size: int, seed: int | None) -> int:
    """Show the first failure in full, and any of another kind in brief. Give the job's status."""
    first = failures[0]
    if first.is_verdict:  # which rank heard of it first is chance
        first = min(failure for failure in failures if failure.summary == first.summary)
    console.write(first.rank, STDERR, first.details.encode(errors="backslashreplace"))
    alike = [failure.rank for failure in failures if failure.summary == first.summary]
    text = f"{format_ranks(alike)} of {size} failed with status {first.status}"
    if seed is not None:
        text += f", under --seed {seed}"
    others = [f for f in failures if f.summary != first.summary and not f.is_consequence]
    if rows := others if first.details else [f for f in failures if not f.is_consequence]:
        text += "\n" + format_table(group_rows((f.rank, (f.summary, f.site)) for f in rows))
    console.say(text)
    return first.status


def format_traceback(error: BaseException) -> str:
    """Python's own text, less the launcher's frames and those that only word a refusal."""
    seen: set[int] = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        link.__traceback__ = _trimmed(link)
        link = link.__cause__ or link.__context__
    return "".join(traceback.format_exception(error))


def _trimmed(error: BaseException) -> TracebackType | None:
    entries = []
    entry = error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    while entries and _is_plumbing(entries[0]):
        del entries[0]
    if isinstance(error, CollectiveError | ValueError | TypeError):
        entries = [entry for entry in entries if not _is_plumbing(entry)]
    trimmed = None
    for entry in reversed(entries):
        trimmed = TracebackType(trimmed, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return trimmed


def _is_plumbing(entry: TracebackType) -> bool:
    names = entry.tb_frame.f_globals
    return names.get("__tracebackhide__") is True or names.get("__name__") == "contextlib"
