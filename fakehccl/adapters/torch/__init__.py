"""PyTorch on emulated ranks and on MPI. Importing this package imports torch."""

from fakehccl.adapters.torch.session import distributed

__all__ = ["distributed"]
