"""Stands in for `hccl_test.manage.api`, the stub that MindSpore's tests import."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from fakehccl import manage
from fakehccl.hccl import state
from fakehccl.hccl.singleton import Hccl


def get_rank_size(group: str | None = None) -> int:
    """As in `fakehccl.manage`, but a name of the compiler's, `<size>-<hash>`, gives its size."""
    compiled = isinstance(group, str) and re.fullmatch(r"([1-9][0-9]*)-\w+", group)
    if compiled and group not in state.current().groups:
        return int(compiled[1])
    return manage.get_rank_size(group)


def _ignore_fusion_hint(*args: object, **kwargs: object) -> None:
    """Fusion only batches calls: it changes no result."""


@contextmanager
def importable() -> Iterator[None]:
    """Make `hccl_test.manage.api` give our `Hccl` and group functions, ahead of any on the path."""
    package, inner, api = modules = [
        ModuleType(name) for name in ("hccl_test", "hccl_test.manage", "hccl_test.manage.api")
    ]
    vars(package).update(__path__=[], manage=inner)
    vars(inner).update(__path__=[], api=api)
    vars(api).update(
        {name: getattr(manage, name) for name in manage.__all__},
        Hccl=Hccl,
        get_rank_size=get_rank_size,
        set_fusion_strategy_by_idx=_ignore_fusion_hint,
        set_fusion_strategy_by_size=_ignore_fusion_hint,
    )
    ours = {module.__name__: module for module in modules}
    displaced = {name: sys.modules[name] for name in ours if name in sys.modules}
    sys.modules.update(ours)
    try:
        yield
    finally:
        for name in ours:
            sys.modules.pop(name, None)
        sys.modules.update(displaced)
