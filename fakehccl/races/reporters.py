"""How the code that a rank runs reaches its run's `History`."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar
from types import FrameType
from typing import Any, Protocol

from collectives._diagnostics.callsite import Site, site_of
from collectives.errors import RaceError
from fakehccl.races.accesses import Kind, Stack
from fakehccl.races.history import History
from fakehccl.runtime.engines.process.remote import Connection
from fakehccl.runtime.rank import Rank, current_rank

__tracebackhide__ = True

REQUEST = "files"
FORK_REQUEST = "fork"
"""The kinds of message that a process rank sends its supervisor: a report, and a fork's socket."""

_MOST_LINES = 4


class Reporter(Protocol):
    def __call__(self, method: str, *details: object) -> None:
        """Call that method of the history for this rank. A race fails the rank, and is raised."""


class ReporterOfProcess(Reporter, Protocol):
    """That of a process rank, or of one of its forks."""

    pid: int
    rank_pid: int

    def announce_fork(self, descriptor: int) -> None:
        """Give the supervisor its end of the socket of a fork that is about to be made."""


run_in_this_process: ContextVar[History | None] = ContextVar("history", default=None)
"""Set for ranks that are threads or greenlets."""

is_muted: ContextVar[bool] = ContextVar("is_muted", default=False)
"""Set inside a function that is reported as a whole."""

of_this_process: ReporterOfProcess | None = None


def current() -> Reporter | None:
    """None if this code is no rank's, or is not watched."""
    if is_muted.get():
        return None
    history, rank = run_in_this_process.get(), current_rank.get()
    if history is not None and rank is not None:
        return _SharedReporter(history, rank)
    return of_this_process if of_this_process and of_this_process.pid == os.getpid() else None


def note_rendezvous() -> None:
    """A framework is initialising communication. On hardware, that waits for every rank."""
    if report := current():
        report("meet")


def user_stack() -> Stack:
    sites: list[Site] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and len(sites) < _MOST_LINES:
        sites.append(site := site_of(frame))
        while frame is not None and (frame.f_code.co_filename, frame.f_lineno) != site:
            frame = frame.f_back
        frame = frame and frame.f_back
    return tuple(sites)


def call_history(history: History, rank: int, method: str, *details: object) -> object:
    token = is_muted.set(True)  # it reads source files
    try:
        return getattr(history, method)(rank, *details)
    finally:
        is_muted.reset(token)


def serve(history: History, rank: int, child: Any, ticket: int, *request: Any) -> None:
    """Answer a process rank at once, as it may hold a lock that the running rank is trying."""
    try:
        call_history(history, rank, *request)
    except RaceError as error:
        child.answer(ticket, None, error)
    else:
        child.answer(ticket, None)


class _SharedReporter:
    def __init__(self, history: History, rank: Rank) -> None:
        self._history, self._rank = history, rank

    def __call__(self, method: str, *details: object) -> None:
        rank = self._rank
        # A file may be closed later, by whoever drops it. Only the rank's own stack can fail it.
        if rank.error is None and not rank.has_returned and rank._own_task() is not None:
            try:
                call_history(self._history, rank.index, method, *details)
            except RaceError as error:
                rank.fail(error)
                raise
            if method in ("look", "miss") and self._is_repeat(*details):
                rank.pause()  # a sleeping thread would not yield, and would poll for ever

    def _is_repeat(self, *details: Any) -> bool:
        path, stack = details[1:] if isinstance(details[0], Kind) else details[:2]
        return bool(call_history(self._history, self._rank.index, "is_repeat", path, stack))


class ProcessReporter:
    def __init__(self, connection: Connection, fail: Callable[[BaseException], object]) -> None:
        self.pid = self.rank_pid = os.getpid()
        self._connection, self._fail = connection, fail

    def __call__(self, method: str, *details: object) -> None:
        if self._can_ask():
            try:
                self._connection.catch_up()
                self._connection.ask(REQUEST, method, *details)
            except RaceError as error:
                self._fail(error)
                raise

    def announce_fork(self, descriptor: int) -> None:
        if self._can_ask():
            self._connection.catch_up()
            self._connection.ask(FORK_REQUEST, descriptors=[descriptor])

    def _can_ask(self) -> bool:
        """A signal handler or a finalizer may run in the middle of a call, and then cannot."""
        return os.getpid() == self.pid and self._connection._reader != threading.get_ident()
