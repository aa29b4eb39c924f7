"""Carries the job's own notes between processes, without ever blocking."""

import pickle
from typing import Any

from mpi4py import MPI

_TAG = 0


class Mailbox:
    """Notes from one sender arrive in the order sent. Ranks are world ranks."""

    def __init__(self, comm: MPI.Intracomm, world_ranks: tuple[int, ...]) -> None:
        self.comm = comm
        self._world_ranks = world_ranks
        self.addresses = {rank: address for address, rank in enumerate(world_ranks)}
        self._leaving: list[MPI.Request] = []
        self._arriving: list[tuple[int, bytearray, MPI.Request]] = []
        self._status = MPI.Status()

    def send(self, note: object, *ranks: int) -> None:
        payload = pickle.dumps(note)
        # Synchronous, so that `is_flushed` means that nothing is still on its way.
        self._leaving += [self.comm.Issend(payload, self.addresses[rank], _TAG) for rank in ranks]

    def is_flushed(self) -> bool:
        self._leaving = [request for request in self._leaving if not request.Test()]
        return not self._leaving

    def collect(self) -> list[tuple[int, Any]]:
        """The notes that have arrived, each with its sender."""
        if self._leaving:
            self.is_flushed()
        while message := self.comm.Improbe(MPI.ANY_SOURCE, _TAG, self._status):
            buffer = bytearray(self._status.Get_count())
            sender = self._world_ranks[self._status.Get_source()]
            self._arriving.append((sender, buffer, message.Irecv(buffer)))
        notes, late, late_senders = [], [], set()
        for sender, buffer, request in self._arriving:
            if sender not in late_senders and request.Test():
                notes.append((sender, pickle.loads(buffer)))
            else:
                late.append((sender, buffer, request))
                late_senders.add(sender)
        self._arriving = late
        return notes

    @property
    def is_receiving(self) -> bool:
        return bool(self._arriving)
