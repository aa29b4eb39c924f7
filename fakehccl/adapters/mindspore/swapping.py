"""Puts our patches into MindSpore, and takes them out again."""

from contextlib import ExitStack
from unittest import mock

from collectives.errors import UnsupportedError
from fakehccl.adapters import hccl_test
from fakehccl.adapters.mindspore.compiler import native
from fakehccl.adapters.mindspore.mode import mode

__tracebackhide__ = True

# A handle that was collected would undo some of its patches, and a conftest.py keeps none.
_open: list[ExitStack] = []


def swap_in(*, compiler: bool = False) -> ExitStack:
    """Serve MindSpore's ranks, groups and collectives, and `hccl_test.manage.api`, from now on.

    With `compiler=True`, sharded graphs compile as for Ascend, on whichever rank `Hccl()` or
    `global_rank` names. They give slices, layouts and calls, but no values.

    To restore what this call changed, use the result in a `with` statement, or `close()` it.

    >>> from mindspore import communication
    >>> from fakehccl.adapters.mindspore import swap_in
    >>> with swap_in(), fakehccl.Hccl().override(rank_id=5, rank_size=8):
    ...     communication.init()
    ...     print(communication.get_rank(), communication.get_group_size())
    5 8
    """
    with ExitStack() as stack:
        if compiler:
            native.check_wheel()
            stack.enter_context(mock.patch.object(mode, "compiles", True))
        if not mode.is_swapped:
            _patch(stack)
        handle = stack.pop_all()
    _open.append(handle)
    handle.callback(_open.remove, handle)
    return handle


def _patch(stack: ExitStack) -> None:
    import mindspore

    try:
        from fakehccl.adapters.mindspore import device, graphs, groups, refusals
        from fakehccl.adapters.mindspore.compiler import defaults
        from fakehccl.adapters.mindspore.eager import (
            early_use,
            functions,
            gradients,
            in_place,
            operators,
        )

        stack.callback(defaults.restore_defaults)
        # The order matters: operators and functions replace what refusals has put in.
        modules = groups, device, graphs, refusals, operators, functions, gradients, in_place
        for module in (*modules, early_use):
            for owner, name, value in module.patches():
                is_new = name == "__setattr_flag__"
                stack.enter_context(mock.patch.object(owner, name, value, create=is_new))
    except (AttributeError, ImportError) as error:
        raise UnsupportedError(
            f"fakehccl is made for MindSpore 2.10, and cannot patch {mindspore.__version__} "
            f"({error}); install mindspore==2.10.0"
        ) from error
    stack.enter_context(hccl_test.importable())
    stack.enter_context(mock.patch.multiple(mode, is_swapped=True, device=mode.device))
