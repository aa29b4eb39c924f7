"""Runs a function on ranks that share this process: threads or greenlets."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from collectives import Communicator, init
from collectives._diagnostics.callsite import hide_packages
from collectives.registry import ambient_world
from fakehccl.adapters.imports import for_each_framework
from fakehccl.adapters.mpi4py_import import emulating_mpi4py
from fakehccl.adapters.registry import Adapter, hidden_packages
from fakehccl.emulation.results import Results
from fakehccl.emulation.settings import RunSettings
from fakehccl.hccl.state import place_emulated
from fakehccl.jobs.outcome import Failure
from fakehccl.races import files
from fakehccl.races.history import History
from fakehccl.races.watching import watching_shared_ranks
from fakehccl.runtime.backend import FakeBackend
from fakehccl.runtime.compute_threads import (
    limit_new_thread,
    one_compute_thread,
    user_has_set_count,
)
from fakehccl.runtime.engines import swap
from fakehccl.runtime.engines.base import Interrupt, Stopped
from fakehccl.runtime.engines.greenlet import GreenletEngine
from fakehccl.runtime.engines.thread import ThreadEngine
from fakehccl.runtime.generators import NUMPY, PYTHON, Generator, rank_seed
from fakehccl.runtime.rank import Rank
from fakehccl.runtime.world import World

__tracebackhide__ = True

hide_packages(*hidden_packages())


def run_in_this_process(
    settings: RunSettings,
    program: Callable[[Communicator], Any],
    states: Iterable[swap.ProcessState] = (),
) -> Results:
    """Only an interrupt is raised. Each rank also gets its own copy of each of `states`."""
    return _Run(settings, program).run(states)


class _Run:
    def __init__(self, settings: RunSettings, program: Callable[[Communicator], Any]) -> None:
        self._settings, self._program = settings, program
        self._is_threaded = settings.engine == "thread"
        engine = ThreadEngine() if self._is_threaded else GreenletEngine()
        self._world = World(settings.size, engine, settings.seed)
        self._values: list[Any] = [None] * settings.size
        self._unseeded: list[Generator] = []
        self._limits_threads = not user_has_set_count()

    def run(self, states: Iterable[swap.ProcessState]) -> Results:
        world, injector = self._world, self._settings.injector
        if injector is not None:
            injector.on_crash = lambda rank, *details: world.ranks[rank].fail(*details)
        if self._is_threaded:
            self._unseeded += (each for each in (PYTHON, NUMPY) if each.is_unseeded())
            for kind in swap.OF_A_THREAD:
                world.scheduler.isolate(kind())
        with ExitStack() as self._guards, for_each_framework(self._guard), one_compute_thread():
            self._guards.enter_context(emulating_mpi4py())
            for state in states:
                world.scheduler.isolate(state)
            history = History(world) if self._settings.cluster.checks_files else None
            with watching_shared_ranks(history):
                world.run(self._main_on_thread if self._is_threaded else self._main)
        errors = {rank.index: rank.error for rank in world.failed if rank.error is not None}
        failures = [Failure.of(*failed) for failed in errors.items()]
        misses = injector.misses(range(len(world.ranks))) if injector else []
        return Results(self._settings, self._values, failures, errors, misses + world.notes())

    def _guard(self, adapter: Adapter) -> None:
        """This may be called on a rank, which is then the first to have imported the framework."""
        hooks = adapter.hooks()
        self._guards.enter_context(hooks.refuse_threads())
        if self._is_threaded and (generator := hooks.generator) is not None:
            running = self._world.scheduler.running
            if running is not None:
                generator.note_origin()
            seed, is_unseeded = self._settings.seed, generator.is_unseeded()
            start = (lambda rank: rank_seed(seed, rank)) if is_unseeded else None
            self._world.scheduler.isolate(swap.FrameworkRandom(generator, start))

    def _main_on_thread(self, rank: Rank) -> None:
        for generator in self._unseeded:
            generator.seed(rank_seed(self._settings.seed, rank.index))
        if self._limits_threads:
            limit_new_thread()
        self._main(rank)

    def _main(self, rank: Rank) -> None:
        world, settings = self._world, self._settings
        backend = FakeBackend(world, world.channel, rank.index)
        ambient_world.set(place_emulated(backend, settings.cluster, settings.watchers))
        try:
            self._values[rank.index] = self._program(init())
            if world.waits.clocks is not None:
                files.finish()
            rank.check_for_leaks()
        except (KeyboardInterrupt, Interrupt, Stopped):
            raise
        except BaseException as error:
            if not world.scheduler.engine.is_stopping:
                rank.fail(error)
