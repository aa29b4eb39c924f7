"""Shows where a child process is, even when it holds the GIL or is stuck in a C library."""

import faulthandler
import os
import re
import signal
import tempfile
import time
from collections.abc import Sequence
from typing import NamedTuple

import collectives
from collectives._diagnostics.deadlock import Elsewhere
from fakehccl.launcher.user_code import UserCode

MOST_STACKS = 100  # faulthandler's own limit

_DUMP = signal.SIGURG  # programs have no use for it, and it is ignored by default
_SECONDS_TO_ANSWER = 1.0
_SECONDS_BETWEEN_LOOKS = 0.05

_LINE = re.compile(
    r"^Rank (?P<rank>\d+) has (?P<owned>\d+)"
    r"|^(?:Current t|T)hread (?P<thread>0x\w+)"
    r'|^  File "(?P<file>.*)", line (?P<line>\d+) in (?P<function>.*)',
    re.MULTILINE,
)


class Frame(NamedTuple):
    file: str
    line: int
    function: str


class Stack(NamedTuple):
    rank: int | None
    frames: list[Frame]
    """Innermost first."""


class Stacks:
    """Made before a fork. The child calls `offer` and `assign`, and the parent `take`."""

    def __init__(self) -> None:
        with tempfile.TemporaryFile("ab+") as file:
            self._descriptor = os.dup(file.fileno())  # it must stay open while Python shuts down

    def offer(self) -> None:
        faulthandler.register(_DUMP, self._descriptor)

    def assign(self, thread: int, rank: int) -> None:
        os.write(self._descriptor, b"Rank %d has %d\n" % (rank, thread))

    def take(self, pid: int) -> list[Stack]:
        """Each thread's stack, the main thread's first. There are none if Python has shut down."""
        before = size = os.fstat(self._descriptor).st_size
        os.kill(pid, _DUMP)
        deadline = time.monotonic() + _SECONDS_TO_ANSWER
        while time.monotonic() < deadline:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            previous, size = size, os.fstat(self._descriptor).st_size
            if size == previous != before:
                break
        return _parse(os.pread(self._descriptor, size, 0).decode("unicode_escape", "replace"))


def _parse(dump: str) -> list[Stack]:
    owners: dict[int, int] = {}
    stacks: list[Stack] = []
    for match in _LINE.finditer(dump):
        if match["rank"]:
            owners[int(match["owned"])] = int(match["rank"])
        elif match["thread"]:
            stacks.append(Stack(owners.get(int(match["thread"], 16)), []))
        elif stacks:
            stacks[-1].frames.append(Frame(match["file"], int(match["line"]), match["function"]))
    return stacks[::-1]


def whereabouts(stacks: Sequence[Stack], user_code: UserCode) -> Elsewhere | None:
    """What the first of these threads that is in the user's code does there."""
    for stack in stacks:
        call = None
        for frame in stack.frames:
            if user_code.includes(frame.file):
                return Elsewhere(f"in {call}" if call else "running", (frame.file, frame.line))
            if frame.file.startswith(collectives.__path__[0] + os.sep):
                call = frame.function
    return None
