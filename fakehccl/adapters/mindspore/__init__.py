"""Real MindSpore, with fakehccl in place of HCCL."""

from contextlib import ExitStack
from unittest import mock

from collectives.errors import UnsupportedError
from fakehccl.adapters import hccl_test

__all__ = ["swap_in"]

# Emulated ranks enter and leave in any order, so the patches last from first in to last out.
_patches = ExitStack()
_holders = 0


def swap_in() -> ExitStack:
    """Serve MindSpore's ranks, groups and collectives, and `hccl_test.manage.api`, from now on.

    To restore all that was patched, use the result in a `with` statement, or `close()` it.
    """
    global _holders, _patches
    if not _holders:
        _patches = _patch()
    _holders += 1
    handle = ExitStack()
    handle.callback(_leave)
    return handle


def _leave() -> None:
    global _holders
    _holders -= 1
    if not _holders:
        _patches.close()


def _patch() -> ExitStack:
    import mindspore

    with ExitStack() as stack:
        try:
            from fakehccl.adapters.mindspore import groups, refusals
            from fakehccl.adapters.mindspore.eager import gradients, operators

            for owner, name, value in (
                *groups.patches(),
                *gradients.patches(),
                *refusals.patches(),
            ):
                stack.enter_context(mock.patch.object(owner, name, value))
            for owner, name, value in operators.patches():
                stack.enter_context(mock.patch.object(owner, name, value, create=True))
        except (AttributeError, ImportError) as error:
            raise UnsupportedError(
                f"fakehccl is made for MindSpore 2.10, and cannot patch {mindspore.__version__} "
                f"({error}); install mindspore==2.10.0"
            ) from error
        stack.enter_context(hccl_test.importable())
        return stack.pop_all()
