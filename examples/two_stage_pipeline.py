"""Train a classifier on two pipeline stages of 8 ranks each, with Lamb.

python examples/two_stage_pipeline.py       # the layouts of ranks 0 and 8, with no peers
fakehccl run -n 16 examples/two_stage_pipeline.py
"""

import numpy as np

import collectives
import fakehccl
from collectives import kernels
from collectives.sharding import Layout, Mesh, Parameter, ShardedArray
from collectives.training import Boundary, Lamb, Pipeline

FIRST, SECOND = ((2, 1), (1, 4)), ((1, 2), (2, 2))


def make_parameters(comm, rng, features):
    def weight(name, shape):
        # Each rank draws other values, so the stage's first rank sends its own to the rest.
        drawn = 0.1 * rng.standard_normal(shape, np.float32)
        everywhere = Layout(Mesh(comm.size), (None, None))
        return Parameter(comm, name, ShardedArray.from_global(comm, drawn, everywhere, root=0))

    bias = Parameter(comm, "bias", np.full((1, 16), 0.1, np.float32))
    return weight("w1", (features, 16)), weight("w2", (16, 16)), bias


def make_batches(rows, steps):
    rng = np.random.default_rng(100)
    inputs = rng.standard_normal((steps, rows, 96), np.float32)
    labels = np.eye(16, dtype=np.float32)[rng.integers(16, size=(steps, rows))]
    return list(zip(inputs, labels, strict=True))


def train(world, batches, schedule="1f1b", epochs=2):
    """Return this stage's parameters, and each step's loss and gradients."""
    crossing = kernels.matmul.infer([(8, 16), (16, 16)], SECOND, size=8).output
    pipeline = Pipeline(world, [Boundary((None, 16), crossing)], micro_batches=4, schedule=schedule)
    rng = np.random.default_rng(world.rank)
    w1, w2, bias = parameters = make_parameters(pipeline.comm, rng, (96, 16)[pipeline.stage])
    optimizer = Lamb(parameters, lr=0.01)

    def forward(x):
        hidden = kernels.matmul(kernels.matmul(x, w1, strategy=FIRST), w2, strategy=SECOND)
        return kernels.add(kernels.relu(hidden), bias)

    def cross_entropy(logits, labels):
        return kernels.mean(kernels.softmax_cross_entropy(logits, labels))

    history = []
    for inputs, labels in batches * epochs:
        loss, gradients = pipeline.gradients(forward, cross_entropy, inputs, labels)
        optimizer.step(gradients)
        history.append((loss, gradients))
    return parameters, history


def layouts(world):
    with kernels.LayoutReport() as report:
        train(world, make_batches(rows=32, steps=2))
    return report


if __name__ == "__main__":
    world = collectives.init()
    if world.size == 1:
        for rank in 0, 8:
            print(f"rank {rank}", fakehccl.dry_run(layouts, size=16, rank=rank).result, sep="\n")
    else:
        _, history = train(world, make_batches(rows=32, steps=2))
        if world.rank == 8:
            print("losses", *(f"{loss.local:.3f}" for loss, _ in history))
