"""Has MPI make the communicator of a new group.

`MPI_Comm_create_group` blocks and cannot be given up. So the members first shake hands by control
messages, which the deadlock check can see, and enter it only when all are known to be coming.

A group also gets a spare communicator for `to_mpi4py`, which then needs no other rank.
MPICH has only 2,048 contexts, so once a member has many groups open, spares are made on demand.
"""

from functools import partial

from mpi4py import MPI

from collectives._calls.arguments import LARGEST_TAG
from collectives.mpi.channel import MpiChannel
from collectives.mpi.lanes import Phases
from collectives.mpi.monitor import messages
from collectives.mpi.monitor.mailbox import TAG
from collectives.mpi.progress import has_other_threads, lock, mpi_allows_threads, start_thread

_MOST_SPARES = 512


def form(channel: MpiChannel, open_groups: int) -> Phases:
    mailbox, first = channel.mailbox, channel.world_ranks[0]
    has_room = open_groups <= _MOST_SPARES
    if mailbox.rank == first:
        while len(channel.arrivals) < len(channel.world_ranks) - 1:
            yield []
        makes_spare = has_room and all(channel.arrivals.values())
        mailbox.send(messages.AllArrived(channel.name, makes_spare), *channel.others)
        connect(channel, makes_spare)
    else:
        mailbox.send(messages.Arrived(channel.name, has_room), first)
    while not channel.comm and channel.mpi_error is None:
        yield []


def connect(channel: MpiChannel, makes_spare: bool) -> None:
    """Every member has arrived."""
    channel.is_connecting = True
    if has_other_threads() and mpi_allows_threads():
        # Two threads may be making groups, whose last handshakes reach ranks in different orders.
        start_thread(partial(_create, channel, makes_spare))
    else:
        _create(channel, makes_spare)


def _create(channel: MpiChannel, makes_spare: bool) -> None:
    mailbox = channel.mailbox
    everybody = mailbox.comm.Get_group()
    members = everybody.Incl([mailbox.addresses[rank] for rank in channel.world_ranks])
    # MPI tells concurrent creations apart by this tag.
    tag = TAG + 1 + int.from_bytes(channel.name) % LARGEST_TAG
    try:
        comm = mailbox.comm.Create_group(members, tag)
        spare = comm.Dup() if makes_spare else channel.spare
        with lock:
            channel.comm, channel.spare = comm, spare
    except MPI.Exception as error:
        channel.mpi_error = error
    finally:
        members.Free()
        everybody.Free()
        channel.is_connecting = False


def make_spare(channel: MpiChannel) -> Phases:
    spare, request = channel.comm.Idup()
    yield [request]
    channel.spare = spare
