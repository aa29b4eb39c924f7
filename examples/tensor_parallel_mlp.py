"""A two-layer MLP whose hidden units are shared among the ranks, checked against plain numpy.

fakehccl run -n 8 examples/tensor_parallel_mlp.py [--save result.npy]
"""

import argparse

import numpy as np

import collectives

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--save", help="a file for the output")
arguments = parser.parse_args()

generator = np.random.default_rng(0)
x = generator.standard_normal((32, 64), np.float32)
w1 = generator.standard_normal((64, 256), np.float32) / 8
w2 = generator.standard_normal((256, 64), np.float32) / 16

comm = collectives.init()
own_units = np.array_split(np.arange(256), comm.size)[comm.rank]
hidden = np.maximum(x @ w1[:, own_units], 0)
y = comm.all_reduce(hidden @ w2[own_units])

unsharded = np.maximum(x @ w1, 0) @ w2
np.testing.assert_allclose(y, unsharded, atol=1e-5)
if comm.rank == 0:
    error = np.abs(y - unsharded).max()
    print(f"{comm.size} ranks on {comm.backend}: within {error:.1e} of plain numpy")
    if arguments.save:
        np.save(arguments.save, y)
