"""The choice of a core for a woken thread. The delays are made up, so nothing here is timed."""

import os

import pytest

import fakehccl
from fakehccl.runtime.engines.wakeups import CoreChoice


def share_bound(choice, free, bound, count=3000):
    binds = []
    for _ in range(count):
        binds.append(choice.binds)
        choice.record(bound if choice.binds else free)
    return sum(binds) / count


def test_the_quicker_way_is_taken_as_the_machine_changes():
    choice = CoreChoice()
    assert share_bound(choice, free=8e-6, bound=13e-6) < 0.05
    assert share_bound(choice, free=35e-6, bound=13e-6) > 0.95
    share_bound(choice, free=8e-6, bound=13e-6, count=1000)  # only a retry can find this out
    assert share_bound(choice, free=8e-6, bound=13e-6) < 0.05


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_a_rank_that_is_stopped_has_its_affinity_back():
    cores, seen = os.sched_getaffinity(0), {}

    def program(comm):
        try:
            if comm.rank == 2:
                raise KeyboardInterrupt
            comm.barrier()  # ranks 0 and 1 are bound here, as each starts the next
        finally:
            seen[comm.rank] = os.sched_getaffinity(0)

    with pytest.raises(KeyboardInterrupt):
        fakehccl.run(program, 3, engine="thread")
    assert seen == dict.fromkeys(range(3), cores)
