"""What the machine has, as far as process groups care, and which backend serves a tensor."""

from __future__ import annotations

import torch

from collectives.communicator import Communicator

BACKEND_OF_DEVICE = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}


class Machine:
    """A plain CPU. fakehccl puts a subclass in `current`, which may pretend to have more."""

    @property
    def device(self) -> str | None:
        """The kind of device that the program is using: "cuda", "npu" or None."""
        return None

    @property
    def chip(self) -> str | None:
        return None

    def is_on_host(self, tensor: torch.Tensor) -> bool:
        """Whether `tensor` is known not to be on a device."""
        return True

    def check_call(self, comm: Communicator, backend: str, tensors: list[torch.Tensor]) -> None:
        """Raise if the backend of that name could not reach `tensors`."""

    def bind(self, device: torch.device) -> None:
        """The program has made a group for this device."""

    def rename(self, backend: str) -> str:
        """The backend that a group gets when it asks for this one."""
        return self.default_backend() if backend == "undefined" else backend

    def default_backend(self) -> str:
        """For a group that names none."""
        return BACKEND_OF_DEVICE[self.device or ("npu" if self.chip else "cpu")]


current = Machine()


def backend_for(asked: str, tensor: torch.Tensor | None) -> str:
    """Which backend of a group such as "cpu:gloo,cuda:nccl" takes a call on `tensor`."""
    if ":" not in asked:
        return asked
    by_device = dict(pair.split(":") for pair in asked.split(","))
    is_on_host = current.device is None or (tensor is not None and current.is_on_host(tensor))
    device = "cpu" if is_on_host else current.device
    return by_device.get(device or "cpu") or next(iter(by_device.values()))
