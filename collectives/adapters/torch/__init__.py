"""torch.distributed over any Communicator. Importing this registers the backend "hccl"."""

from collectives.adapters.torch.registration import init_process_group, register

__all__ = ["init_process_group"]

register()
del register
