"""A layer with one expert on each rank. Tokens reach it by an uneven all-to-all, and come back.

fakehccl run -n 4 examples/mindspore_experts.py
"""

import mindspore as ms
import numpy as np
from mindspore import ops
from mindspore.mint import distributed as dist

ms.set_device("Ascend")
dist.init_process_group()
rank, size = dist.get_rank(), dist.get_world_size()

WIDTH, TOKENS = 4, 6
random = np.random.default_rng(0)
tokens, targets = random.standard_normal((2, size, TOKENS, WIDTH), np.float32)
experts = random.standard_normal((size, WIDTH, WIDTH), np.float32)
choices = random.integers(size, size=(size, TOKENS))
exchange = ops.AlltoAllV(block_size=WIDTH)


def sharded_loss(x, weight):
    order = np.argsort(choices[rank], kind="stable")
    sent = ms.Tensor(np.bincount(choices[rank], minlength=size))
    received = ms.Tensor(np.zeros(size, np.int64))
    dist.all_to_all_single(received, sent)
    arrived = exchange(x[ms.Tensor(order)].reshape(-1), sent, received).reshape(-1, WIDTH)
    back = exchange(ops.tanh(arrived @ weight).reshape(-1), received, sent).reshape(-1, WIDTH)
    return ((back - ms.Tensor(targets[rank][order])) ** 2).sum()


def whole_loss(x, weights):
    out = ops.tanh((x.expand_dims(-1) * weights[ms.Tensor(choices)]).sum(-2))
    return ((out - ms.Tensor(targets)) ** 2).sum()


own, every, losses = ms.Tensor(experts[rank]), ms.Tensor(experts), []
for _ in range(3):
    loss, (dx, dw) = ms.value_and_grad(sharded_loss, (0, 1))(ms.Tensor(tokens[rank]), own)
    whole, (whole_dx, whole_dw) = ms.value_and_grad(whole_loss, (0, 1))(ms.Tensor(tokens), every)
    own, every = own - 0.02 * dw, every - 0.02 * whole_dw
    losses.append(ops.AllReduce()(loss))
    for value, expected in (losses[-1], whole), (dx, whole_dx[rank]), (dw, whole_dw[rank]):
        np.testing.assert_allclose(value.asnumpy(), expected.asnumpy(), rtol=1e-4, atol=1e-5)
if rank == 0:
    print("expert losses, as on one device:", *(loss.asnumpy() for loss in losses))
