"""A fake of Huawei's HCCL: it emulates every rank of a job on one machine, with real data."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "Corrupt",
    "Crash",
    "Hccl",
    "InjectedCrash",
    "RankTable",
    "RankTableError",
    "dry_run",
    "manage",
    "run",
]

# Names load on first use. pytest imports this package for its plugin in every project, and must
# not load numpy before a conftest.py has set the variables that numpy reads.
_HOMES = {
    "Corrupt": "faults",
    "Crash": "faults",
    "Hccl": "hccl.singleton",
    "InjectedCrash": "faults",
    "RankTable": "hccl.rank_table",
    "RankTableError": "hccl.rank_table",
    "dry_run": "_dry_run",
    "run": "_run",
}

if TYPE_CHECKING:
    from fakehccl import manage
    from fakehccl._dry_run import dry_run
    from fakehccl._run import run
    from fakehccl.faults import Corrupt, Crash, InjectedCrash
    from fakehccl.hccl.rank_table import RankTable, RankTableError
    from fakehccl.hccl.singleton import Hccl
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = import_module(f"{__name__}.{_HOMES.get(name, name)}")
        value = globals()[name] = getattr(module, name) if name in _HOMES else module
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
