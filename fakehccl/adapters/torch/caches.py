"""Keeps what PyTorch has cached for one rank from being served to another.

DTensor caches plans by mesh, and equal meshes need not be the same rank's. The compiler writes
`get_rank()` into its code as a constant, with no guard. Both would give wrong values in silence.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from collectives.adapters.torch import private
from fakehccl.adapters.torch.state import identity

__tracebackhide__ = True

_REGIONS_PER_RANK = 2**20


@contextmanager
def meshes_by_rank() -> Iterator[None]:
    getstate = private.mesh_getstate.get()

    def unmarked_state(mesh: object) -> dict[str, Any]:
        state: dict[str, Any] = getstate(mesh)
        private.mark_mesh(state, None)  # a saved mesh belongs to whoever loads it
        return state

    with (
        private.mesh_init.replaced(_marking(private.mesh_init.get())),
        private.mesh_setstate.replaced(_marking(private.mesh_setstate.get())),
        private.mesh_getstate.replaced(unmarked_state),
    ):
        try:
            yield
        finally:
            clear_dtensor_caches()


def clear_dtensor_caches() -> None:
    """Their entries can never be hit again, and would keep each rank's groups alive."""
    for clear in private.CLEAR_DTENSOR_CACHES:
        if clear.is_imported:
            clear()


def _marking(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def marking(mesh: object, *args: Any, **kwargs: Any) -> None:
        method(mesh, *args, **kwargs)
        private.mark_mesh(vars(mesh), identity())

    return marking


@contextmanager
def compiled_code_by_rank() -> Iterator[None]:
    """Give each rank regions of its own: what `torch.compile(isolate_recompiles=True)` uses."""
    set_region = private.set_compile_region.get()

    def set_own_region(region: int) -> Any:
        is_own = region >= _REGIONS_PER_RANK - 1
        return set_region(region if is_own else identity() * _REGIONS_PER_RANK + region)

    def use(function: Callable[[int], Any]) -> None:
        private.set_compile_region.set(function)
        if private.compilers_set_region.is_imported:
            private.compilers_set_region.set(function)

    use(set_own_region)
    try:
        yield
    finally:
        use(set_region)
        set_region(-1)
