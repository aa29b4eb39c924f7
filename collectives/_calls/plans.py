"""Remembers calls, so that one that is repeated, or that many ranks make, is checked once.

A call depends on the rank only where sizes are given, so the ranks of a process can share it.
"""

from typing import Any

from collectives._calls.buffers import CallPlan
from collectives._calls.validate import PLANNERS, CallInput, as_fields
from collectives._diagnostics.callsite import Site
from collectives.backend import Backend
from collectives.call import Call, Launch

__tracebackhide__ = True

_MOST_REMEMBERED = 4096
# Exact types, because True and 1.0 equal 1 and would otherwise pass for it.
_PLAIN_TYPES = frozenset({int, str, type(None)})
_MOST_SIZES_REMEMBERED = 64
_remembered: dict[tuple[object, ...], Any] = {}


def plan_call(
    kind: str,
    backend: Backend,
    x: Any,
    site: Site,
    args: tuple[object, ...],
    purpose: str | Launch | None,
) -> CallPlan:
    """The call that `args` ask for on an array like `x`."""
    values: object = args
    for arg in args:
        if type(arg) not in _PLAIN_TYPES:
            values = _with_sizes(args, backend.rank)
            break
    # The remembered Call keeps world_ranks alive, so that id is not reused.
    key = kind, id(backend.world_ranks), x.shape, x.dtype, site, values, purpose
    plan: CallPlan | None = _remembered.get(key)
    if plan is None:
        given = CallInput(kind, backend.rank, backend.world_ranks, x.shape, x.dtype, site, purpose)
        plan = CallPlan(PLANNERS[kind](given, *args))
        if values is not None:
            _remember(key, plan)
    return plan


def plan_without_arguments(
    kind: str, world_ranks: tuple[int, ...], site: Site, purpose: str | Launch | None
) -> Call:
    """A call such as `barrier` or `split`, which is the same on every rank."""
    key = kind, id(world_ranks), site, purpose
    call: Call | None = _remembered.get(key)
    if call is None:
        fields = as_fields(purpose) if kind == "barrier" else {}
        call = Call(kind=kind, world_ranks=world_ranks, site=site, **fields)
        _remember(key, call)
    return call


def _remember(key: tuple[object, ...], value: CallPlan | Call) -> None:
    if len(_remembered) >= _MOST_REMEMBERED:
        _remembered.clear()
    _remembered[key] = value


def _with_sizes(args: tuple[Any, ...], rank: int) -> tuple[object, ...] | None:
    """A key for arguments that include short lists of ints. None if they hold anything else."""
    values = []
    for arg in args:
        if type(arg) in _PLAIN_TYPES:
            values.append(arg)
        elif (
            type(arg) in (list, tuple)
            and len(arg) <= _MOST_SIZES_REMEMBERED
            and set(map(type, arg)) == {int}
        ):
            values.append(tuple(arg))
        else:
            return None
    return rank, *values
