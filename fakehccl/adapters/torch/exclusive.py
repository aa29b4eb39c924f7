"""Refuses a second emulated rank those parts of PyTorch that would crash if two used them."""

from contextlib import AbstractContextManager

from collectives import UnsupportedError
from collectives.adapters.torch import private
from fakehccl.runtime.rank import current_rank

__tracebackhide__ = True


def profiler() -> AbstractContextManager[None]:
    prepare = private.prepare_profiler.get()

    def prepare_on_one_rank(profile: object) -> None:
        if not _claim(private.prepare_profiler):
            raise UnsupportedError(
                "torch's profiler crashes if two threads use it, and emulated ranks are threads; "
                "profile on one rank only, or run on MPI"
            )
        prepare(profile)

    return private.prepare_profiler.replaced(prepare_on_one_rank)


def custom_ops() -> AbstractContextManager[None]:
    """Defining an operator again frees the earlier one, which its rank would still call."""
    open_library = private.open_op_library.get()

    def open_on_one_rank(namespace: str, name: str) -> object:
        if not _claim((private.open_op_library, namespace, name)):
            raise UnsupportedError(
                f"a second rank defines the custom op {namespace}::{name}, but emulated ranks "
                "share torch's operators; define it in an installed package, which they import "
                "only once, or run on MPI"
            )
        return open_library(namespace, name)

    return private.open_op_library.replaced(open_on_one_rank)


def _claim(key: object) -> bool:
    """False if another rank of this run has claimed `key`."""
    rank = current_rank.get()
    return rank is None or rank.world.shared.setdefault(key, rank) is rank
