"""Passes the launcher's standard input to the MPI ranks that ask for it, one at a time."""

import threading
from contextlib import suppress

from fakehccl.jobs.console import Console
from fakehccl.launcher.mpi_rank import input_fifo

# A debugger that prompts again within this time keeps the terminal, though other ranks wait.
_SECONDS_TO_ASK_AGAIN = 1.0


class InputServer:
    def __init__(self, console: Console, folder: str) -> None:
        self._console, self._folder = console, folder
        self._sizes: dict[int, int] = {}
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._serve, daemon=True)

    def ask(self, rank: int, size: int) -> None:
        with self._changed:
            self._sizes[rank] = size
            self._changed.notify()
        if self._thread.ident is None:
            self._thread.start()

    def _serve(self) -> None:
        rank = None
        while True:
            rank, size = self._next_request(rank)
            data = self._console.read(rank, size)
            with suppress(OSError):  # the rank, or the whole job, has ended meanwhile
                input_fifo(self._folder, rank).write_bytes(data)

    def _next_request(self, last: int | None) -> tuple[int, int]:
        with self._changed:
            if last is not None:
                self._changed.wait_for(lambda: last in self._sizes, _SECONDS_TO_ASK_AGAIN)
            self._changed.wait_for(lambda: self._sizes)
            rank = last if last is not None and last in self._sizes else min(self._sizes)
            return rank, self._sizes.pop(rank)
