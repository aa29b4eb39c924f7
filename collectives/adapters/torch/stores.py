"""The key-value store that torch.distributed wants beside its groups."""

import socket
from collections.abc import Callable

from collectives.adapters.torch.private import HashStore, Store, TCPStore
from collectives.communicator import Communicator
from collectives.errors import UnsupportedError

__tracebackhide__ = True

OPENERS: dict[str, Callable[[Communicator], Store]] = {}
"""By the name of a backend whose ranks cannot use sockets, as they take turns in one process."""

_last_served: list[Store] = []
"""Under torchrun the store outlives rank 0's groups, so a slower rank may still read from it."""


def open_store(comm: Communicator) -> Store:
    """A new store that the ranks share. They all call this, and it waits for all."""
    if comm.backend in OPENERS:
        return OPENERS[comm.backend](comm)
    if comm.size == 1:
        return HashStore()
    if comm.backend == "fakehccl":
        raise shared_state_error()
    return _tcp_store(comm._unwatched())


def shared_state_error() -> UnsupportedError:
    return UnsupportedError(
        "torch.distributed needs all the ranks, each with torch state of its own; start the script "
        "with `fakehccl run -n N`, or under fakehccl.run use "
        "`with fakehccl.adapters.torch.distributed(comm):`"
    )


def _tcp_store(comm: Communicator) -> Store:
    hosts = comm.all_gather_object(socket.gethostname())
    # The store has no authentication, so it is open to the network only if it must be.
    interface, host = ("127.0.0.1", "127.0.0.1") if len(set(hosts)) == 1 else ("", hosts[0])
    if comm.rank:
        return TCPStore(host, comm.broadcast_object(None), comm.size)
    with socket.create_server((interface, 0)) as listener:
        port = comm.broadcast_object(listener.getsockname()[1])
        store = TCPStore(host, port, comm.size, is_master=True, master_listen_fd=listener.detach())
    _last_served[:] = [store]
    return store
