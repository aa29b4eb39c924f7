"""The store of emulated ranks: in memory, and a rank that waits for a key lets the others run."""

from datetime import timedelta
from typing import Any

from collectives import Communicator, UnsupportedError
from collectives.adapters.torch.private import HashStore, Store, TCPStore
from collectives.adapters.torch.stores import shared_state_error
from fakehccl.adapters.torch.state import TorchState
from fakehccl.runtime.rank import Rank, current_rank

__tracebackhide__ = True


def open_store(comm: Communicator) -> Store:
    rank = current_rank.get()
    if comm.size == 1 and (rank is None or len(rank.world.ranks) == 1):
        return HashStore()
    if rank is None or not rank.world.scheduler.isolates(TorchState):
        raise shared_state_error()
    # C++ does not keep a Python store alive, so the world does. A script may initialise many times.
    key = SharedStore, comm.world_ranks
    rank.local[key] = generation = rank.local.get(key, 0) + 1
    store: Store = rank.world.shared.setdefault((key, generation), SharedStore())
    comm._unwatched().barrier()
    return store


def _running_rank() -> Rank:
    rank = current_rank.get()
    if rank is None or not rank.is_caller():
        raise UnsupportedError(
            "a background thread waited for the store of emulated ranks; use the rank's own thread"
        )
    return rank


def _give_way() -> None:
    """For loops that poll the store."""
    rank = _running_rank()
    rank.world.pause(rank)


class SharedStore(Store):
    def __init__(self) -> None:
        super().__init__()
        self._table = HashStore()

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        if not self._table.check(keys):
            doing = f"waits for {', '.join(map(repr, keys))} in the store"
            _running_rank().wait_until(lambda: self._table.check(keys), doing)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._table.get(key)

    def check(self, keys: list[str]) -> bool:
        if not self._table.check(keys):
            _give_way()
        return self._table.check(keys)

    def add(self, key: str, value: int) -> int:
        if value == 0:
            _give_way()
        return self._table.add(key, value)

    def set(self, key: str, value: Any) -> None:
        self._table.set(key, value)

    def compare_set(self, key: str, expected_value: Any, desired_value: Any) -> bytes:
        return self._table.compare_set(key, expected_value, desired_value)

    def delete_key(self, key: str) -> bool:
        return self._table.delete_key(key)

    def num_keys(self) -> int:
        return self._table.num_keys()

    def clone(self) -> "SharedStore":
        return self


class InMemoryTCPStore(SharedStore):
    """For scripts that make their own TCPStore, whose master would wait without giving way."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return TCPStore(*args, **kwargs) if current_rank.get() is None else super().__new__(cls)

    def __init__(self, host_name: str, port: int, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        opened = _running_rank().world.shared.setdefault(InMemoryTCPStore, [])
        self.host, self.port = host_name, port or 2**16 - 1 - len(opened)
        self._table = next((other for other in opened if other.port == self.port), self)._table
        opened.append(self)
