"""HCCL's result codes."""

import enum


class Result(enum.IntEnum):
    """What HCCL returns when it refuses. People search their logs for these."""

    HCCL_E_PARA = 1
    HCCL_E_NOT_SUPPORT = 5
    HCCL_E_NOT_FOUND = 6

    def explain(self, cause: str) -> str:
        return f"{cause} [{self.name}, code {self.value}]"


class HcclError(ValueError, RuntimeError):
    """HCCL would refuse these arguments. MindSpore expects, and catches, a RuntimeError."""
