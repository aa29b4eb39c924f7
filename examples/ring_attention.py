"""Causal attention over a sequence that is cut across ranks, and its training.

Each rank keeps its queries, while the keys and values travel round a ring. A running softmax
takes in one block at a time, so no rank ever gathers the sequence. `shard_map` sends the gradients
round the ring the other way.

    fakehccl run -n 4 examples/ring_attention.py
"""

import numpy as np

import collectives
from collectives import kernels
from collectives.sharding import Layout, Mesh, Parameter
from collectives.training import SGD, Tape, shard_map, stop_gradient
from fakehccl.testing import check_gradients

TOKENS, TARGETS = np.random.default_rng(0).standard_normal((2, 50, 16))


def ring_attention(comm, q, k, v, *, blocks):
    """One rank's part. `blocks[r]` are the positions of rank r's tokens, and may be uneven."""
    before, after = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
    mine = blocks[comm.rank][:, None]
    peak = np.full(mine.shape, -np.inf)  # each query's highest score so far
    total, weighted = np.zeros(mine.shape), np.zeros(v.shape)
    visiting = np.stack([k, v])
    for step in range(comm.size):
        theirs = blocks[(comm.rank - step) % comm.size]
        if step:
            like = collectives.Placeholder((2, len(theirs), k.shape[1]), k.dtype)
            visiting = comm.sendrecv(visiting, after, before, like=like)
        keys, values = visiting
        scores = np.where(theirs <= mine, q @ keys.T / np.sqrt(q.shape[1]), -np.inf)
        # The peak cancels out of the result, so it needs no gradient.
        highest = stop_gradient(scores).max(axis=1, keepdims=True, initial=-np.inf)
        new_peak = np.maximum(peak, highest)
        fade, weights = np.exp(peak - new_peak), np.exp(scores - new_peak)
        total = total * fade + weights.sum(axis=1, keepdims=True)
        weighted = weighted * fade + weights @ values
        peak = new_peak
    return weighted / total


def loss_of(mesh, embedding, query, key, value):
    by_token = Layout(mesh, (0, None))
    blocks = [np.arange(len(TOKENS))[by_token.box(TOKENS.shape, rank)[0]] for rank in mesh.ranks]
    attend = shard_map(ring_attention, [by_token] * 3, by_token)
    x = kernels.matmul(TOKENS, embedding, strategy=(by_token, None))
    y = x + attend(x @ query, x @ key, x @ value, blocks=blocks)
    return kernels.mean((y - TARGETS) ** 2)


def plain_loss(embedding, query, key, value):
    x = TOKENS @ embedding
    weights = np.tril(np.exp(x @ query @ (x @ key).T / np.sqrt(x.shape[1])))
    return np.mean((x + weights / weights.sum(axis=1, keepdims=True) @ x @ value - TARGETS) ** 2)


def main(comm):
    parameters = [
        Parameter(comm, name, init="normal", shape=(16, 16), scale=0.25, dtype="float64")
        for name in ("embedding", "query", "key", "value")
    ]
    optimizer, losses = SGD(parameters, lr=1), []
    for _ in range(3):
        with Tape() as tape:
            loss = loss_of(Mesh(comm.size), *parameters)
        gradients = tape.gradients(loss)
        np.testing.assert_allclose(loss.local, plain_loss(*(p.to_global() for p in parameters)))
        check_gradients(plain_loss, parameters, gradients)
        optimizer.step(gradients)
        losses.append(loss.local)
    assert losses[-1] < losses[0]
    if comm.rank == 0:
        print(f"ring attention on {comm.size} ranks matches numpy")
    return np.array(losses)


if __name__ == "__main__":
    main(collectives.init())
