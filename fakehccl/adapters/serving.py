"""Swaps fakehccl in under every framework that a process rank uses."""

from contextlib import ExitStack

from collectives._diagnostics.callsite import hide_packages
from fakehccl.adapters import hccl_test
from fakehccl.adapters.imports import for_each_framework
from fakehccl.adapters.registry import Adapter, Host, hidden_packages

__tracebackhide__ = True

hide_packages(*hidden_packages())


def serve_frameworks(host: Host, seed: int | None = None) -> ExitStack:
    """Serve them until the result is closed. `seed` is where their generators start."""

    def serve(adapter: Adapter) -> None:
        hooks = adapter.hooks()
        served.enter_context(hooks.serve(host))
        if seed is not None and hooks.generator is not None:
            hooks.generator.seed(seed)

    with ExitStack() as stack:
        served = stack.enter_context(ExitStack())
        stack.enter_context(hccl_test.importable())
        stack.enter_context(for_each_framework(serve))
        return stack.pop_all()
