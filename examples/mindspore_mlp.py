"""A tensor- and sequence-parallel MLP in MindSpore, trained beside the same on one device.

fakehccl run -n 4 examples/mindspore_mlp.py
"""

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from mindspore.communication import get_group_size, get_rank, init

ms.set_device("Ascend")
init()
rank, size = get_rank(), get_group_size()

random = np.random.default_rng(0)
tokens, targets = random.standard_normal((2, 4 * size, 8), np.float32)
up = random.standard_normal((8, 4 * size), np.float32) / 4
down = random.standard_normal((4 * size, 8), np.float32) / 4
own = slice(4 * rank, 4 * rank + 4)  # of the tokens, and of the hidden units


class Mlp(nn.Cell):
    def __init__(self, up, down, gather, scatter):
        super().__init__()
        self.up, self.down = ms.Parameter(up.copy()), ms.Parameter(down.copy())
        self.gather, self.scatter = gather, scatter

    def construct(self, x, y):
        out = self.scatter(ops.tanh(self.gather(x) @ self.up) @ self.down)
        return ((out - y) ** 2).sum() / len(tokens)


def train(net, reduce, x, y):
    optimizer = nn.SGD(net.trainable_params(), learning_rate=0.05)
    differentiate = ms.value_and_grad(net, 0, optimizer.parameters)

    @ms.jit
    def step(x, y):
        loss, (dx, gradients) = differentiate(x, y)
        optimizer(gradients)
        return reduce(loss), dx, *gradients

    return [[value.asnumpy() for value in step(ms.Tensor(x), ms.Tensor(y))] for _ in range(3)]


sharded = Mlp(up[:, own], down[own], ops.AllGather(), ops.ReduceScatter())
ours = train(sharded, ops.AllReduce(), tokens[own], targets[own])
whole = train(Mlp(up, down, ops.Identity(), ops.Identity()), ops.Identity(), tokens, targets)
for step, (loss, dx, dup, ddown) in zip(ours, whole, strict=True):
    for value, expected in zip(step, (loss, dx[own], dup[:, own], ddown[own]), strict=True):
        np.testing.assert_allclose(value, expected, rtol=1e-4, atol=1e-5)
if rank == 0:
    print("MLP losses, as on one device:", *(step[0] for step in ours))
