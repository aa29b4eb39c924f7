"""Swaps fakehccl in under every framework that a process rank uses."""

import importlib
import importlib.util
import os
import sys
import traceback
from contextlib import ExitStack, suppress

from collectives._diagnostics.callsite import hide_packages
from collectives.registry import current_world
from fakehccl.adapters import hccl_test
from fakehccl.adapters.children import guarding_children
from fakehccl.adapters.imports import after_import, for_each_framework, quick_framework_imports
from fakehccl.adapters.mpi4py_import import emulating_mpi4py
from fakehccl.adapters.registry import ADAPTERS, Adapter, Host, hidden_packages, loaded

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
        _set_variables(stack)
        stack.enter_context(guarding_children(os.getpid()))
        served = stack.enter_context(ExitStack())
        stack.enter_context(hccl_test.importable())
        if getattr(current_world(), "name", "mpi") != "mpi":
            stack.enter_context(emulating_mpi4py(is_fork=True))
        elif host.backend != "mpi":
            stack.enter_context(after_import(["mpi4py.MPI"], lambda name: _say_no_ranks(host)))
        stack.enter_context(quick_framework_imports())
        stack.enter_context(for_each_framework(serve))
        return stack.pop_all()


def prepare_frameworks(device: str | None) -> None:
    """In a template, prepare the loaded frameworks for ranks that pretend to have `device`."""
    for adapter in loaded():
        with suppress(Exception):  # each rank will try again, and report the error
            adapter.hooks().prepare_template(device)


def _say_no_ranks(host: Host) -> None:
    """Unless a library such as Lightning is only looking for MPI."""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None))
    if {name.partition(".")[0] for name in modules}.isdisjoint(hidden_packages()):
        host.say("without -n, mpi4py is the real one, with a world of one rank; give -n for more")


def _set_variables(stack: ExitStack) -> None:
    """For each framework that is installed: a script may read them before it imports that one."""
    for adapter in ADAPTERS:
        module, package = adapter.variables_module, adapter.package
        if module is None or not (package in sys.modules or importlib.util.find_spec(package)):
            continue
        for name, value in importlib.import_module(module).variables().items():
            if name in os.environ:
                stack.callback(os.environ.__setitem__, name, os.environ[name])
            else:
                stack.callback(os.environ.pop, name, None)
            os.environ[name] = value
