"""Runs a test's body on emulated ranks."""

from contextlib import ExitStack
from typing import Any

import pytest

from collectives import Communicator
from collectives._diagnostics.format import format_error
from fakehccl._run import Emulation
from fakehccl.pytest_plugin import hypothesis
from fakehccl.pytest_plugin.blame import Blame, blame_for, describe_others
from fakehccl.pytest_plugin.body import Body
from fakehccl.pytest_plugin.isolation import Patches, Streams, UnreadOutput, mocks_entered_once
from fakehccl.pytest_plugin.marker import Job
from fakehccl.runtime.engines.swap import WarningFilters

__tracebackhide__ = True


class EmulatedRunner:
    def __init__(self, item: pytest.Function, job: Job) -> None:
        self._item = item
        self._job = job

    def run(self, body: Body) -> Any:
        job, fixtures = self._job, self._item.funcargs.values()
        emulation = Emulation(job.size, engine=job.engine, seed=job.seed, chip=job.chip)
        patches = Patches()
        outputs = [UnreadOutput(f) for f in fixtures if isinstance(f, pytest.CaptureFixture)]
        filters = [WarningFilters()] if job.engine == "greenlet" else []  # threads have their own
        for state in (*outputs, Streams(self._item.config), patches, *filters):
            emulation.world.scheduler.isolate(state)
        enter_example = hypothesis.carry_example()

        def program(comm: Communicator) -> Any:
            with ExitStack() as exits, enter_example(), patches.context() as patch:
                for output in outputs:
                    exits.callback(output.keep_the_rest)
                return body.run(comm, patch)

        with mocks_entered_once(body.function):
            emulation.run(program)
        for output in outputs:
            output.write_the_rest()
        if emulation.world.failed:
            raise _explain(emulation)
        return emulation.world.results[0]

    def run_property(self, test: hypothesis.Property) -> None:
        test.search(self.run)


def _explain(emulation: Emulation) -> BaseException:
    culprit = max(emulation.world.failed, key=lambda rank: blame_for(rank.error))
    error = emulation._noted(culprit)
    others = {
        rank.index: format_error(rank.error)
        for rank in emulation.world.failed
        if rank is not culprit and rank.error is not None and blame_for(rank.error) == Blame.OWN
    }
    if others:
        error.add_note(describe_others(others, format_error(error)))
    return error
