"""What the MindSpore adapter does at each point in a rank's life."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NoReturn
from unittest import mock

from mindspore.communication import _comm_helper, management

from collectives.errors import UnsupportedError
from fakehccl.adapters.mindspore import groups, swap_in
from fakehccl.adapters.mindspore.mode import mode
from fakehccl.adapters.mindspore.settings import current_settings
from fakehccl.adapters.registry import Hooks, Host

__tracebackhide__ = True


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    raise UnsupportedError(
        "MindSpore cannot communicate on ranks that share a process, as it has one context "
        'and one gradient recorder for all of them; pass engine="process"'
    )


class _MindSporeHooks(Hooks):
    @contextmanager
    def serve(self, host: Host) -> Iterator[None]:
        say = host.say if host.is_script else mode.say
        with swap_in(compiler=host.wants_compiler), mock.patch.object(mode, "say", say):
            yield

    @contextmanager
    def refuse_threads(self) -> Iterator[None]:
        with ExitStack() as stack:
            # `init` starts with the first. Every question and collective looks its group up.
            for owner, name in (
                (management, "_host_distribute"),
                (_comm_helper, "_check_bypass_rank_id_and_size"),
                (groups, "ask"),
            ):
                stack.enter_context(mock.patch.object(owner, name, _refuse))
            yield

    def survives_fork(self) -> bool:
        # An operator, a compile and a dataset each start threads that a fork would wait for.
        return False

    def carry_settings(self) -> Callable[[], object]:
        return current_settings().apply


HOOKS = _MindSporeHooks()
