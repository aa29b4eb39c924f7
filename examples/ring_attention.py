"""Causal attention over a sequence that is cut across ranks.

Each rank keeps its queries, while the keys and values travel round a ring. A running softmax
takes in one block at a time, so no rank ever holds the whole sequence.

    fakehccl run -n 4 examples/ring_attention.py
"""

import numpy as np

import collectives
from collectives.sharding import Layout, Mesh, ShardedArray, initialize


def ring_attention(q, k, v):
    """`q`, `k` and `v` are (tokens, features), cut by tokens alike. Blocks may be uneven."""
    comm, layout = q.comm, q.layout
    tokens = np.arange(q.shape[0])
    blocks = [tokens[layout.box(q.shape, rank)[0]] for rank in range(comm.size)]
    before, after = (layout.mesh.neighbor(comm.rank, 0, step, wrap=True) for step in (-1, 1))

    mine = blocks[comm.rank][:, None]
    peak = np.full(mine.shape, -np.inf)  # each query's highest score so far
    total, weighted = np.zeros(mine.shape), np.zeros(v.local.shape)
    visiting = np.stack([k.local, v.local])
    for step in range(comm.size):
        theirs = blocks[(comm.rank - step) % comm.size]
        if step:
            like = collectives.Placeholder((2, len(theirs), k.shape[1]), k.dtype)
            visiting = comm.sendrecv(visiting, after, before, like=like)
        keys, values = visiting
        scores = np.where(theirs <= mine, q.local @ keys.T / np.sqrt(q.shape[1]), -np.inf)
        new_peak = np.maximum(peak, scores.max(axis=1, keepdims=True, initial=-np.inf))
        fade, weights = np.exp(peak - new_peak), np.exp(scores - new_peak)
        total = total * fade + weights.sum(axis=1, keepdims=True)
        weighted = weighted * fade + weights @ values
        peak = new_peak
    return ShardedArray.from_local(comm, weighted / total, v.shape, layout)


def plain_attention(q, k, v):
    scores = np.where(np.tri(len(q)), q @ k.T / np.sqrt(q.shape[1]), -np.inf)
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True) @ v


def main(comm):
    by_tokens = Layout(Mesh(comm.size), (0, None))
    q, k, v = (
        initialize(comm, "normal", (50, 16), by_tokens, seed=seed, dtype="float64")
        for seed in range(3)
    )
    result = ring_attention(q, k, v).to_global()
    expected = plain_attention(q.to_global(), k.to_global(), v.to_global())
    np.testing.assert_allclose(result, expected, atol=1e-12)
    if comm.rank == 0:
        print(f"ring attention on {comm.size} ranks matches numpy")
    return result


if __name__ == "__main__":
    main(collectives.init())
