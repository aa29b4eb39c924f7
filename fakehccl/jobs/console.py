"""Shares one terminal among the ranks: whole lines out, each labelled, and input on request."""

import io
import os
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import TextIO

STDOUT, STDERR = 1, 2

# A progress bar ends its lines with a lone carriage return. Only the next byte can tell.
_LINE_END = re.compile(rb"\n|\r(?=[^\n])")


class Console:
    def __init__(self) -> None:
        self._sinks = {STDOUT: sys.stdout.buffer, STDERR: sys.stderr.buffer}
        self._unfinished: defaultdict[tuple[int, int], bytearray] = defaultdict(bytearray)
        self._is_prompting = False
        self._said: set[str] = set()
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._unfinished.clear()

    def write(self, rank: int | None, stream: int, data: bytes) -> None:
        """Show the lines that `data` completes. Text that is no rank's is shown as it is."""
        with self._lock:
            if rank is None:
                self._show(stream, data)
                return
            text = self._unfinished[rank, stream]
            unsearched = max(len(text) - 1, 0)
            text += data
            ends = [match.end() for match in _LINE_END.finditer(text, unsearched)]
            if ends:
                lines = [text[start:end] for start, end in zip([0, *ends], ends, strict=False)]
                del text[: ends[-1]]
                label = _label(rank)
                self._show(stream, b"".join(label + line for line in lines if line != b"\r"))

    def say(self, text: str) -> None:
        """A message of the launcher's own."""
        self.write(None, STDERR, f"fakehccl: {text}\n".encode(errors="backslashreplace"))

    def say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.say(text)

    def finish_lines(self, rank: int | None = None) -> None:
        """End what a rank, by default each one, has left without a newline."""
        with self._lock:
            keys = sorted(self._unfinished) if rank is None else [(rank, STDOUT), (rank, STDERR)]
            for key in keys:
                if self._unfinished.get(key):
                    self.write(*key, b"\n")

    def read(self, rank: int | None, size: int) -> bytes:
        """A rank that has prompted, as pdb does, gets one line. The rest is for rank 0 alone."""
        with self._lock:
            prompt = None if rank is None else self._unfinished.pop((rank, STDOUT), None)
            if rank is not None and prompt:
                self._show(STDOUT, _label(rank) + prompt)
                self._is_prompting = True
        if rank and not prompt:
            return b""
        # Unbuffered, so that the next line is still there for whichever rank asks next.
        with open(0, "rb", buffering=0, closefd=False) as source:
            data = source.readline(size) if prompt else source.read(size)
            with self._lock:
                if data and source.isatty():  # the terminal has echoed the newline
                    self._is_prompting = False
                self._show(STDOUT, b"")
        return data or b""

    def _show(self, stream: int, data: bytes) -> None:
        if self._is_prompting:
            self._is_prompting = False
            self._show(STDOUT, b"\n")
        self._sinks[stream].write(data)
        self._sinks[stream].flush()


def _label(rank: int) -> bytes:
    return b"[rank %d] " % rank


def text_output(original: TextIO, write: Callable[[bytes], None]) -> TextIO:
    """A stand-in for `sys.stdout` or `sys.stderr` that hands its bytes straight to `write`."""
    raw = _Output(original.fileno(), original.name, write)
    return _SharedText(raw, original.encoding, original.errors, write_through=True)


def text_input(original: TextIO, read: Callable[[int], bytes]) -> TextIO:
    """A stand-in for `sys.stdin` that calls `read` whenever it needs more."""
    # Given descriptor 0 on a terminal, input() would bypass both streams, and lose the label.
    raw = _Input(os.dup(original.fileno()), original.name, read)
    return _SharedText(io.BufferedReader(raw, 2**16), original.encoding, original.errors)


class _SharedText(io.TextIOWrapper):
    def detach(self):  # type: ignore[no-untyped-def]
        """One rank that wraps the buffer anew must not take it from the others."""
        return self.buffer


class _Standard(io.RawIOBase):
    def __init__(self, descriptor: int, name: str) -> None:
        self._descriptor = descriptor
        self.name = name

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def close(self) -> None:
        """Other ranks still need it."""


class _Output(_Standard):
    def __init__(self, descriptor: int, name: str, write: Callable[[bytes], None]) -> None:
        super().__init__(descriptor, name)
        self._write = write

    def writable(self) -> bool:
        return True

    def write(self, data: bytes) -> int:  # type: ignore[override]
        self._write(data := bytes(data))
        return len(data)


class _Input(_Standard):
    def __init__(self, descriptor: int, name: str, read: Callable[[int], bytes]) -> None:
        super().__init__(descriptor, name)
        self._read = read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self._read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
