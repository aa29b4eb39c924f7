"""Pins the public names and their arguments. A line may be added to the list, but never lost."""

import importlib
import inspect
from pathlib import Path

import pytest

PINNED = (Path(__file__).parent / "data" / "public_names.txt").read_text()

MODULES = [
    "collectives",
    "collectives.conformance",
    "collectives.kernels",
    "collectives.mpi",
    "collectives.sharding",
    "collectives.training",
    "fakehccl",
    "fakehccl.manage",
    "fakehccl.testing",
    pytest.param("collectives.adapters.torch", marks=pytest.mark.torch),
    pytest.param("fakehccl.adapters.torch", marks=pytest.mark.torch),
    pytest.param("fakehccl.adapters.mindspore", marks=pytest.mark.mindspore),
]

# Programs get these from functions, so their constructors are not public.
NOT_CONSTRUCTED = {"Kernel", "Plan", "ShardedArray"}


def describe(name, value):
    is_error = inspect.isclass(value) and issubclass(value, Exception)
    if is_error or name in NOT_CONSTRUCTED or not callable(value):
        return name
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(value).parameters.values()
        if parameter.name != "self" and not parameter.name.startswith("_")
    ]
    return f"{name}{inspect.Signature(parameters)}"


def public_names(module):
    for name in sorted(module.__all__):
        value = getattr(module, name)
        yield describe(name, value)
        if inspect.isclass(value):
            for member in sorted(
                {*dir(value), *inspect.get_annotations(value)} - {*dir(Exception)}
            ):
                if not member.startswith("_"):
                    attribute = getattr(value, member, None)
                    yield describe(f"{name}.{member}", attribute)


@pytest.mark.parametrize("name", MODULES)
def test_public_names_are_those_pinned(name):
    pinned = PINNED.partition(f"[{name}]\n")[2].partition("\n\n")[0].splitlines()
    assert list(public_names(importlib.import_module(name))) == pinned
