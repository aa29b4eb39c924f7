"""The frameworks that we serve. The rest of the emulator knows them only through this list.

An entry holds names alone, so that reading it loads no framework. The module that it names has
`HOOKS`, and is imported only once the framework has been.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from fakehccl.runtime.generators import Generator


class Adapter(NamedTuple):
    package: str
    """The framework's top-level package."""
    hooks_module: str
    distributed: tuple[str, ...]
    """A test or function whose module imports one of these gets process ranks."""
    libraries: tuple[str, ...] = ()
    """Packages built on the framework. Errors look past their frames for the user's line."""
    preload: tuple[str, ...] = ()
    """What is worth importing once for all ranks, besides `package`. It must not read RANK."""
    slow_preload: tuple[str, str] | None = None
    """One of `preload`, and a pattern. A script whose source does not match can do without it."""
    stand_ins: tuple[str, ...] = ()
    """Vendors' packages that the adapter offers once the framework has been imported."""
    has_generator: bool = False
    """The pytest plugin then imports the hooks with the framework, to see who seeds it."""
    variables_module: str | None = None
    """Its `variables()` are those of the framework's own launcher. It must not import `package`."""
    refusals_module: str | None = None
    """Its `refusing_unserved()` is entered in the processes that a served program spawns."""

    def hooks(self) -> Hooks:
        hooks: Hooks = importlib.import_module(self.hooks_module).HOOKS
        return hooks


ADAPTERS = (
    Adapter(
        "torch",
        "fakehccl.adapters.torch.hooks",
        distributed=(
            "torch.distributed",
            "torch.nn.parallel",
            "collectives.adapters.torch",
            "fakehccl.adapters.torch",
        ),
        libraries=(
            "accelerate",
            "lightning",
            "lightning_fabric",
            "pytorch_lightning",
            "transformers",
        ),
        preload=("torch._dynamo", "fakehccl.adapters.torch.session"),
        # It takes as long to import as torch. Any optimiser imports it, and so do these.
        slow_preload=(
            "torch._dynamo",
            r"optim|compil|dynamo|[Pp]arallel|fsdp|checkpoint|pipelin|custom_op|DTensor"
            r"|distributed\.(_|tensor|algorithms)|torch\.(export|func|testing)",
        ),
        stand_ins=("torch_npu",),
        has_generator=True,
        refusals_module="fakehccl.adapters.torch.refusals",
    ),
    Adapter(
        "mindspore",
        "fakehccl.adapters.mindspore.hooks",
        distributed=(
            "mindspore.communication",
            "mindspore.mint.distributed",
            "mindspore.ops.communication",
            "mindspore.ops.function.comm_func",  # where the functions of the last are defined
            "fakehccl.adapters.mindspore",
        ),
    ),
    Adapter(
        "paddle",
        "fakehccl.adapters.paddle.hooks",
        distributed=("paddle",),  # importing it gives `paddle.distributed` and `DataParallel`
        libraries=("paddlenlp", "paddleformers"),
        preload=("fakehccl.adapters.paddle.session",),
        has_generator=True,
        variables_module="fakehccl.adapters.paddle.environment",
    ),
)


DEVICES = ("cuda", "npu")

DEVICES_OUTSIDE_A_JOB = 8
"""How many a script or a test sees that has yet to start its ranks: a full server."""


def check_device(device: object) -> str | None:
    if device is not None and device not in DEVICES:
        raise ValueError(f"device={device!r} is unknown; use 'cuda' or 'npu'")
    return None if device is None else str(device)


def loaded() -> list[Adapter]:
    """The adapters whose framework this process has imported."""
    return [adapter for adapter in ADAPTERS if adapter.package in sys.modules]


def hidden_packages() -> list[str]:
    """The packages whose frames are not the user's."""
    return [name for adapter in ADAPTERS for name in (adapter.package, *adapter.libraries)]


class Host:
    """What runs this process as a rank: the launcher, a test or `fakehccl.run`."""

    def __init__(self, backend: str, device: str | None = None) -> None:
        self.backend = backend
        self.device = device
        """One of `DEVICES`, if the user has said what the machine pretends to have."""
        self.device_count: int | None = None
        """How many devices it has, if the rank table is not to say."""
        self.at_end: list[Callable[[], object]] = []
        """Called when the rank's program has ended well, while it can still make calls."""
        self.is_script = False
        self.wants_compiler = False
        """The launcher was given `--mindspore-compiler`."""

    def say(self, text: str) -> None:
        """Tell the user of a script something, once for the whole job."""

    def meet(self, job: str, rank: int, size: int, timeout: float | None) -> None:
        """The program is joining a distributed job as this rank, at the address `job`.

        A process that a test has started learns only now that it is a rank, and joins its world.
        """

    def spawn(
        self, size: int, function: Callable[..., object], args: tuple[Any, ...], *, fork: bool
    ) -> Spawned:
        """Start `function(rank, *args)` on emulated ranks, for a script that starts its own."""
        from collectives.errors import UnsupportedError  # the pytest plugin must not load numpy

        raise UnsupportedError(
            "this rank starts ranks of its own, which is not served; call the function that they "
            "would run, with this rank's number"
        )


class Spawned(Protocol):
    pids: list[int]

    def join(self, timeout: float | None) -> bool:
        """Whether the ranks have ended in time. If one has failed, this ends the script."""


class Hooks:
    """What an adapter does at each point in a rank's life."""

    generator: Generator | None = None

    def serve(self, host: Host) -> AbstractContextManager[object]:
        """Serve the framework's distributed package, in a process that is one rank."""
        raise NotImplementedError

    def prepare_template(self, device: str | None) -> None:
        """In a process that only forks ranks: do once what each of them would do alike.

        This saves time and memory, and `serve` must work without it. It must start no thread.
        """

    def pretend(self, host: Host) -> AbstractContextManager[object]:
        """Show `host.device` in a process that is no rank, such as pytest's."""
        return nullcontext()

    def refuse_threads(self) -> AbstractContextManager[object]:
        """While ranks share this process, make initialising the distributed package an error."""
        return nullcontext()

    def survives_fork(self) -> bool:
        """Whether the framework would work in a fork of this process, as it is now."""
        return True

    def carry_settings(self) -> Callable[[], object] | None:
        """For ranks that cannot be forks: a function that pickles, and applies them there."""
        return None
