"""A bug that only some schedules show: a rank reads a file that its peer may not have written.

    pytest examples/test_schedule_bug.py                  # passes: rank 0 happens to run first
    pytest examples/test_schedule_bug.py --schedules=10   # fails, and prints how to replay it

Collectives give the same results under every schedule. What ranks share in other ways does not.
"""

import numpy as np
import pytest


@pytest.mark.ranks(2)
def test_reload_without_a_barrier(comm, tmp_path):
    weights = comm.all_reduce(np.full(3, comm.rank + 1.0))
    if comm.rank == 0:
        np.save(tmp_path / "weights.npy", weights)
    assert np.load(tmp_path / "weights.npy").tolist() == [3, 3, 3]


@pytest.mark.ranks(2)
def test_reload_after_a_barrier(comm, tmp_path):
    weights = comm.all_reduce(np.full(3, comm.rank + 1.0))
    if comm.rank == 0:
        np.save(tmp_path / "weights.npy", weights)
    comm.barrier()
    assert np.load(tmp_path / "weights.npy").tolist() == [3, 3, 3]
