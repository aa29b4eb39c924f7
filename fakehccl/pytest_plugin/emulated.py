"""Runs a test's body on emulated ranks."""

from typing import Any

from fakehccl.emulation import Emulation
from fakehccl.pytest_plugin.blame import blame_for
from fakehccl.pytest_plugin.body import Body
from fakehccl.pytest_plugin.marker import Job

__tracebackhide__ = True


def run(job: Job, body: Body) -> Any:
    emulation = Emulation(job.size, engine=job.engine, seed=job.seed, chip=job.chip)
    emulation.run(lambda comm: body.run(comm, {}))
    if emulation.world.failed:
        raise emulation._noted(max(emulation.world.failed, key=lambda rank: blame_for(rank.error)))
    return emulation.world.results[0]
