"""torch.distributed over any Communicator. Importing this registers the backend "hccl"."""

# First, because `fakehccl run` imports our submodules as soon as torch has loaded.
import torch  # noqa: F401

from collectives.adapters.torch.registration import init_process_group, register

__all__ = ["init_process_group"]

register()
del register
