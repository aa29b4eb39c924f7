"""What the adapter has been asked to do in this process. Reading it loads no MindSpore."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Patch = tuple[Any, str, Any]
"""An object, the name of its attribute, and the new value."""


@dataclass
class Mode:
    is_swapped: bool = False
    compiles: bool = False
    """Sharded graphs go through MindSpore's compiler for Ascend."""
    device: str = "CPU"
    """The device that the program asked for. Kernels run on the CPU in any case."""
    say: Callable[[str], object] = warnings.warn


mode = Mode()
