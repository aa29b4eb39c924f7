"""Resets `global_rank` and `device_num` for each compile, unless the program has set them.

A compile writes both into the parallel context, which cannot unset them again. The next compile
would then be for the same rank, whatever `Hccl()` had become. So we remember which of them a
compile has filled in, report those as unset, and fill them in afresh each time.
"""

from collections.abc import Iterator
from typing import Any

from mindspore._c_expression import AutoParallelContext

from fakehccl.adapters.mindspore.mode import Patch
from fakehccl.hccl import manage

_SOURCES = {"global_rank": manage.get_rank_id, "device_num": manage.get_rank_size}
_DEFAULTS = {"global_rank": 0, "device_num": 1}

_filled: set[str] = set()


def fill_in() -> None:
    """Call this before each compile."""
    context = AutoParallelContext.get_instance()
    unset = [name for name in _SOURCES if not getattr(context, f"get_{name}_is_set")()]
    for name, value in [(name, _SOURCES[name]()) for name in unset]:
        getattr(context, f"set_{name}")(value)
    _filled.update(unset)


def restore_defaults() -> None:
    """Call this once the patches are gone, so that no later compile inherits the last one's."""
    context = AutoParallelContext.get_instance()
    for name in _filled:
        if getattr(context, f"get_{name}_is_set")():
            getattr(context, f"set_{name}")(_DEFAULTS[name])


def _patches_for(name: str) -> Iterator[Patch]:
    set_value = getattr(AutoParallelContext, f"set_{name}")
    is_set = getattr(AutoParallelContext, f"get_{name}_is_set")

    def choose(context: Any, value: int) -> None:
        _filled.discard(name)
        set_value(context, value)

    yield AutoParallelContext, f"set_{name}", choose
    yield AutoParallelContext, f"get_{name}_is_set", lambda c: is_set(c) and name not in _filled


def patches() -> Iterator[Patch]:
    context = AutoParallelContext.get_instance()
    for name, default in _DEFAULTS.items():
        if getattr(context, f"get_{name}")() != default:  # the program has set it since
            _filled.discard(name)
        yield from _patches_for(name)
