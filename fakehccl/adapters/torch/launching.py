"""What `fakehccl run` does when a script first imports torch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING

import torch

import collectives
from collectives.adapters.torch.private import Name
from collectives.adapters.torch.registration import finish_groups
from fakehccl.adapters.torch.serving import serving
from fakehccl.adapters.torch.spawning import spawning_ranks
from fakehccl.adapters.torch.state import TorchState, isolate
from fakehccl.adapters.torch.store import InMemoryTCPStore
from fakehccl.runtime.rank import current_rank

if TYPE_CHECKING:
    from fakehccl.launcher.launch import Launch

__tracebackhide__ = True


@contextmanager
def serve(launch: Launch) -> Iterator[None]:
    is_mpi = launch.backend == "mpi"

    def announce(asked: str) -> None:
        replaced = "default backend" if asked == "undefined" else f"backend {str(asked)!r}"
        where = "MPI" if is_mpi else "emulated ranks"
        launch.say(f"torch.distributed's {replaced} is replaced by 'hccl' on {where}")

    with ExitStack() as stack:
        stack.enter_context(serving(announce))
        stack.enter_context(spawning_ranks(launch))
        launch.at_script_end.append(finish_groups)
        if not is_mpi:
            stack.enter_context(Name("torch.distributed", "TCPStore").replaced(InMemoryTCPStore))
            stack.enter_context(_repeatable_interop_threads())
            _isolate_ranks(launch)
        elif (seed := launch.generator_seed(collectives.init().rank)) is not None:
            torch.default_generator.manual_seed(seed)
        yield


def _repeatable_interop_threads() -> AbstractContextManager[None]:
    """Torch takes this count only once in a process, and every rank will give it."""
    name = Name("torch", "set_num_interop_threads")
    set_count = name.get()

    def set_if_new(count: int, /) -> None:
        if count != torch.get_num_interop_threads():
            set_count(count)

    return name.replaced(set_if_new)


def _isolate_ranks(launch: Launch) -> None:
    state = TorchState(launch.generator_seed)
    if (rank := current_rank.get()) is not None:
        isolate(rank.world, state)
    launch.states.append(state)  # for the ranks that spawn will start
