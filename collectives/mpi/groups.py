"""Has MPI make the communicator of a new group.

`MPI_Comm_create_group` blocks and cannot be given up. So the members first shake hands by control
messages, which the deadlock check can see, and enter it only when all are known to be coming.

A group also gets a twin for `to_mpi4py`, which can then answer without waiting for other ranks.
MPICH has only 2,048 contexts, so once a member has many groups open, twins are made on demand.
"""

from functools import partial

from mpi4py import MPI

from collectives._calls.arguments import LARGEST_TAG
from collectives.mpi.channel import MpiChannel
from collectives.mpi.lanes import Phases
from collectives.mpi.monitor import messages
from collectives.mpi.monitor.mailbox import TAG
from collectives.mpi.progress import has_other_threads, lock, mpi_allows_threads, start_thread

_MOST_TWINS = 512


def form(channel: MpiChannel, open_groups: int) -> Phases:
    mailbox, first = channel.mailbox, channel.world_ranks[0]
    has_room = open_groups <= _MOST_TWINS
    if mailbox.rank == first:
        while len(channel.arrivals) < len(channel.world_ranks) - 1:
            yield []
        makes_twin = has_room and all(channel.arrivals.values())
        mailbox.send(messages.AllArrived(channel.name, makes_twin), *channel.others)
        connect(channel, makes_twin)
    else:
        mailbox.send(messages.Arrived(channel.name, has_room), first)
    while not channel.comm and channel.mpi_error is None:
        yield []


def connect(channel: MpiChannel, makes_twin: bool) -> None:
    """Every member has arrived."""
    channel.is_connecting = True
    if has_other_threads() and mpi_allows_threads():
        # Two threads may be making groups, whose last handshakes reach ranks in different orders.
        start_thread(partial(_create, channel, makes_twin))
    else:
        _create(channel, makes_twin)


def _create(channel: MpiChannel, makes_twin: bool) -> None:
    mailbox = channel.mailbox
    everybody = mailbox.comm.Get_group()
    members = everybody.Incl([mailbox.addresses[rank] for rank in channel.world_ranks])
    # MPI tells concurrent creations apart by this tag.
    tag = TAG + 1 + int.from_bytes(channel.name) % LARGEST_TAG
    try:
        comm = mailbox.comm.Create_group(members, tag)
        twin = comm.Dup() if makes_twin else channel.twin
        with lock:
            channel.comm, channel.twin = comm, twin
    except MPI.Exception as error:
        channel.mpi_error = error
    finally:
        members.Free()
        everybody.Free()
        channel.is_connecting = False


def make_twin(channel: MpiChannel) -> Phases:
    twin, request = channel.comm.Idup()
    yield [request]
    channel.twin = twin
