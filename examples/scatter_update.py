"""Update rows of a parameter that is cut by columns, then add it to an input cut by rows.

python examples/scatter_update.py           # the layouts and calls of rank 0 of 8, with no peers
fakehccl run -n 8 examples/scatter_update.py
"""

import numpy as np

import collectives
import fakehccl
from collectives import kernels
from collectives.sharding import Parameter


def network(comm, initial, indices, updates, x):
    p = Parameter(comm, "input", initial)
    updated = kernels.scatter_update(p, indices, updates, strategy=((1, 8), (1,), (1, 8)))
    return p, kernels.relu(kernels.add(x, updated, strategy=((8, 1), (8, 1))))


def layouts(comm, initial, indices, updates, x):
    with kernels.LayoutReport(indices=indices, updates=updates, x=x) as report:
        network(comm, initial, indices, updates, x)
    return report


def make_data():
    rng = np.random.default_rng(0)
    initial, updates, x = (rng.standard_normal((n, 128), np.float32) for n in (32, 4, 32))
    return initial, np.array([7, 30, 7, 0], np.int32), updates, x


if __name__ == "__main__":
    comm = collectives.init()
    initial, indices, updates, x = data = make_data()
    if comm.size == 1:
        dry = fakehccl.dry_run(layouts, size=8, rank=0, args=data)
        print(dry.result)
        print("calls:", *(call.kind for call in dry.calls))
    else:
        p, y = network(comm, *data)
        for index, row in zip(indices, updates, strict=True):
            initial[index] = row
        np.testing.assert_array_equal(p.to_global(), initial)
        np.testing.assert_array_equal(y.to_global(), np.maximum(x + initial, 0))
        if comm.rank == 0:
            print("the parameter and the result equal numpy's")
