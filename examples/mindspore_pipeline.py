"""A two-stage pipeline on each pair of ranks. Send and Receive carry the gradients back.

fakehccl run -n 2 examples/mindspore_pipeline.py
"""

import mindspore as ms
import numpy as np
from mindspore import ops
from mindspore.communication import get_rank, init

ms.set_device("Ascend")
init()
stage, peer = get_rank() % 2, get_rank() ^ 1

random = np.random.default_rng(0)
inputs, targets = map(ms.Tensor, random.standard_normal((2, 4, 2, 8), np.float32))
weights = ms.Tensor(random.standard_normal((2, 8, 8), np.float32) / 4)
send, receive = ops.Send(0, peer), ops.Receive(0, peer, [2, 8], ms.float32)


def first_stage(weight, x, y):
    return send(ops.tanh(x @ weight)).sum()  # its gradient is what the peer sends back


def second_stage(weight, x, y):
    # Receive does not read its input, but sends a gradient back only if that input needs one.
    return ((receive(weight) @ weight - y) ** 2).sum()


def both_stages(weights):
    return ((ops.tanh(inputs @ weights[0]) @ weights[1] - targets) ** 2).sum()


differentiate = ms.value_and_grad(second_stage if stage else first_stage)
own, losses = weights[stage], []
for _ in range(3):
    micro_batches = [differentiate(own, x, y) for x, y in zip(inputs, targets, strict=True)]
    loss, gradient = map(sum, zip(*micro_batches, strict=True))
    whole_loss, whole_gradient = ms.value_and_grad(both_stages)(weights)
    own, weights = own - 0.01 * gradient, weights - 0.01 * whole_gradient
    np.testing.assert_allclose(gradient.asnumpy(), whole_gradient.asnumpy()[stage], 1e-4, 1e-5)
    if stage:
        np.testing.assert_allclose(loss.asnumpy(), whole_loss.asnumpy(), 1e-4)
        losses.append(loss.asnumpy())
if get_rank() == 1:
    print("pipeline losses, as on one device:", *losses)
