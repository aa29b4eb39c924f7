"""Pins the public names and their arguments. A line may be added to the list, but never lost."""

import importlib
import inspect
import pkgutil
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
NOT_CONSTRUCTED = {"Kernel", "Plan", "RankTable", "ShardedArray"}

# Programs get instances of these, and never name the class.
RETURNED = [
    "collectives.kernels.definition:DefinedKernel",
    "collectives.kernels.report:LayoutEntry",
    "collectives.kernels.rules.solver:KernelLayouts",
    "collectives.sharding.annotations.op:ShardedOp",
    "collectives.sharding.annotations.tensor:Tensor",
    "collectives.sharding.layouts.dist_attr:OpDistAttr",
    "collectives.sharding.layouts.dist_attr:TensorDistAttr",
    "fakehccl.hccl.table_forms:Device",
    "fakehccl._dry_run:DryRun",
]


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


def members(name, cls):
    fields = [field for base in cls.__mro__ for field in inspect.get_annotations(base)]
    inherited = dir(tuple if issubclass(cls, tuple) else Exception)
    for member in sorted({*dir(cls), *fields} - {*inherited}):
        if not member.startswith("_"):
            yield describe(f"{name}.{member}", getattr(cls, member, None))


def public_names(module):
    for name in sorted(module.__all__):
        value = getattr(module, name)
        yield describe(name, value)
        if inspect.isclass(value):
            yield from members(name, value)


def returned_names():
    for path in RETURNED:
        yield from members(path.partition(":")[2], pkgutil.resolve_name(path))


def pinned(section):
    return PINNED.partition(f"[{section}]\n")[2].partition("\n\n")[0].splitlines()


@pytest.mark.parametrize("name", MODULES)
def test_public_names_are_those_pinned(name):
    assert list(public_names(importlib.import_module(name))) == pinned(name)


def test_members_of_returned_objects_are_those_pinned():
    assert list(returned_names()) == pinned("returned")
