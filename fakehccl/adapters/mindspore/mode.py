"""What the adapter has been asked to do in this process. Reading it loads no MindSpore."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from collectives._diagnostics.callsite import call_site

Patch = tuple[Any, str, Any]
"""An object, the name of its attribute, and the new value."""


def _warn(text: str) -> None:
    warnings.warn_explicit(text, UserWarning, *call_site())


@dataclass
class Mode:
    is_swapped: bool = False
    compiles: bool = False
    """Sharded graphs go through MindSpore's compiler for Ascend."""
    device: str = "CPU"
    """The device that the program asked for. Kernels run on the CPU in any case."""
    say: Callable[[str], object] = _warn


mode = Mode()
