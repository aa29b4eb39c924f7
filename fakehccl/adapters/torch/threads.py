"""Keeps torch.distributed off ranks that share a process."""

from contextlib import AbstractContextManager

from collectives.errors import UnsupportedError
from fakehccl.adapters.torch.refusals import guarding_groups
from fakehccl.runtime.world import World

__tracebackhide__ = True


def refusing_groups() -> AbstractContextManager[None]:
    # Every way to make a group goes through one of these.
    names = "rendezvous", "_process_group_name"
    return guarding_groups(names, lambda *args: require_own_process())


def require_own_process() -> None:
    if World.active:  # a process rank that a thread rank has started passes
        raise UnsupportedError(
            "torch.distributed keeps a rank's state in its process, which these ranks share; "
            'pass engine="process", or import torch.distributed at the top of the module'
        )
