"""Gives each rank one compute thread: BLAS gives the same bits only at the same count."""

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from threadpoolctl import ThreadpoolController

THREAD_COUNT_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


def user_has_set_count() -> bool:
    return any(os.environ.get(name) for name in THREAD_COUNT_VARIABLES)


def one_thread_variables() -> dict[str, str]:
    """What limits the libraries that load later, unless the user has set a count."""
    return {} if user_has_set_count() else dict.fromkeys(THREAD_COUNT_VARIABLES, "1")


@contextmanager
def one_compute_thread() -> Iterator[None]:
    """Limit the libraries that are loaded now, unless the user has set a count."""
    if user_has_set_count():
        yield
        return
    with _loaded_libraries(len(sys.modules)).limit(limits=1):
        yield


def limit_new_thread() -> None:
    """OpenMP keeps its count for each thread, so a rank's own thread must set it again."""
    for library in _loaded_openmp(len(sys.modules)).lib_controllers:
        library.set_num_threads(1)


def stop_openmp_threads() -> None:
    """Call this before a fork. GNU OpenMP would wait in the child for threads that it lacks."""
    for library in _loaded_openmp(len(sys.modules)).lib_controllers:
        if pause := getattr(library.dynlib, "omp_pause_resource_all", None):
            pause(1)  # omp_pause_soft, which keeps the settings


# Finding the libraries takes milliseconds, and only an import can load another.
@functools.lru_cache(maxsize=1)
def _loaded_libraries(module_count: int) -> ThreadpoolController:
    return ThreadpoolController()


@functools.lru_cache(maxsize=1)
def _loaded_openmp(module_count: int) -> ThreadpoolController:
    return _loaded_libraries(module_count).select(user_api="openmp")
