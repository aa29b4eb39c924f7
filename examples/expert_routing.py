"""A mixture of experts, with one expert on each rank.

A gate picks an expert for each token. One uneven all-to-all takes the tokens to their experts and
another brings the answers back, so nothing is padded and no token is dropped.

    fakehccl run -n 4 examples/expert_routing.py
"""

import numpy as np

import collectives
from collectives.sharding import Layout, Mesh, ShardedArray, initialize


def mixture(tokens, gate, experts):
    """`tokens` is cut by rows and `experts` by expert; every rank has all of `gate`."""
    comm = tokens.comm
    choice = (tokens.local @ gate.local).argmax(axis=1)
    order = np.argsort(choice, kind="stable")
    leaving = np.bincount(choice, minlength=comm.size)
    arriving = comm.all_to_all(leaving)

    guests = comm.all_to_all(tokens.local[order], send_sizes=leaving, recv_sizes=arriving)
    answers = np.maximum(guests @ experts.local[0], 0)
    result = np.empty_like(tokens.local)
    result[order] = comm.all_to_all(answers, send_sizes=arriving, recv_sizes=leaving)
    return ShardedArray.from_local(comm, result, tokens.shape, tokens.layout)


def plain_mixture(tokens, gate, experts):
    return np.array([np.maximum(row @ experts[(row @ gate).argmax()], 0) for row in tokens])


def main(comm):
    mesh = Mesh(comm.size)

    def normal(shape, dims, seed):
        return initialize(comm, "normal", shape, Layout(mesh, dims), seed=seed, dtype="float64")

    tokens = normal((30, 8), (0, None), seed=0)
    gate = normal((8, comm.size), (None, None), seed=1)
    experts = normal((comm.size, 8, 8), (0, None, None), seed=2)
    result = mixture(tokens, gate, experts).to_global()
    expected = plain_mixture(tokens.to_global(), gate.local, experts.to_global())
    np.testing.assert_allclose(result, expected, atol=1e-12)
    if comm.rank == 0:
        print(f"expert routing on {comm.size} ranks matches numpy")
    return result


if __name__ == "__main__":
    main(collectives.init())
