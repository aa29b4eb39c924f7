"""What `--fakehccl-device` and `--fakehccl-spawn` do in pytest's own process."""

from contextlib import ExitStack

import pytest

from fakehccl.adapters.imports import for_each_framework
from fakehccl.adapters.registry import Host
from fakehccl.pytest_plugin import options


def serve(config: pytest.Config, stack: ExitStack) -> None:
    """Runs before the user's modules are imported, since they may ask for devices on import."""
    if (device := options.device(config)) is not None:
        host, served = Host("pytest", device), stack.enter_context(ExitStack())
        stack.enter_context(
            for_each_framework(lambda each: served.enter_context(each.hooks().pretend(host)))
        )
    if config.known_args_namespace.fakehccl_spawn:
        from fakehccl.emulation.spawned.child import Choices
        from fakehccl.emulation.spawned.parent import emulating_children

        seed = config.known_args_namespace.fakehccl_seed
        choices = Choices(device, options.chip(config), seed, options.waived(config))
        stack.enter_context(emulating_children(choices))
