"""torch.distributed for the length of a `with` block."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import torch.distributed as dist

from collectives import Communicator
from collectives.adapters.torch.registration import finish_groups, init_process_group, live_groups
from fakehccl.adapters.torch.serving import serving
from fakehccl.adapters.torch.state import TorchState, isolate, temporary_state
from fakehccl.runtime.rank import current_rank

__tracebackhide__ = True


@contextmanager
def distributed(comm: Communicator) -> Iterator[ModuleType]:
    """Give torch.distributed, initialised with `comm` as its world, on either backend.

    Every rank of `comm` enters the block. Inside it each has its own groups, generator, default
    dtype and modes, and afterwards all of that is as it was.
    """
    if (rank := current_rank.get()) is not None:
        isolate(rank.world, TorchState())
    with serving(), temporary_state():
        init_process_group(comm)
        try:
            yield dist
            finish_groups()
        finally:
            for group in live_groups():
                group.abort()  # after an error, peers may never post what is pending
            if dist.is_initialized():
                dist.destroy_process_group()
