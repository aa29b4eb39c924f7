"""PyTorch on emulated ranks and on MPI. Importing this package imports torch."""

from __future__ import annotations

from contextlib import AbstractContextManager
from types import ModuleType
from typing import TYPE_CHECKING

import torch  # noqa: F401

if TYPE_CHECKING:
    from collectives import Communicator

__all__ = ["distributed"]


def distributed(
    comm: Communicator, backend: str | None = None
) -> AbstractContextManager[ModuleType]:
    """Give torch.distributed for a `with` block, initialised with `comm` as its world.

    Every rank of `comm` enters the block, on process ranks or on MPI. Afterwards the groups are
    destroyed, and torch's generator, default dtype and modes are as they were. `backend` is the
    one that the world serves: by default the device's, or "hccl" with a chip, or "gloo".

    >>> def program(comm):
    ...     with distributed(comm) as dist:
    ...         return dist.get_rank()
    >>> fakehccl.run(program, 2)
    [0, 1]
    """
    # Only now, as it registers a backend: ranks that use just torch's tensors load `hooks`.
    from fakehccl.adapters.torch.session import Initialised

    return Initialised(comm, backend)
