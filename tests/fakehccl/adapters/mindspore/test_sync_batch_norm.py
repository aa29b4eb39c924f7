"""SyncBatchNorm works wherever it needs no peers, and is refused by name elsewhere."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import communication, mint, nn

import fakehccl
from collectives import UnsupportedError
from fakehccl.adapters.mindspore import swap_in

pytestmark = [
    pytest.mark.mindspore,
    pytest.mark.usefixtures("swapped"),
    pytest.mark.filterwarnings("ignore:MindSpore code under ms.jit"),
]

X = np.arange(8, dtype=np.float32).reshape(2, 2, 2, 1)
REFUSAL = "SyncBatchNorm over several ranks.*BatchNorm2d.*ops.AllReduce"

each_layer = pytest.mark.parametrize(
    "layer", [nn.SyncBatchNorm, mint.nn.SyncBatchNorm], ids=["nn", "mint"]
)


def evaluate_and_train(layer):
    net = layer(2)
    np.testing.assert_allclose(net.set_train(False)(ms.Tensor(X)).asnumpy(), X, rtol=1e-4)
    for step in (net.set_train(), ms.grad(net)):
        with pytest.raises(UnsupportedError, match=REFUSAL):
            step(ms.Tensor(X))


@each_layer
@pytest.mark.parametrize("mode", [ms.PYNATIVE_MODE, ms.GRAPH_MODE])
@pytest.mark.parametrize("device", ["Ascend", "CPU"])
def test_a_lone_rank_evaluates_but_does_not_train(layer, mode, device):
    ms.set_device(device)
    ms.set_context(mode=mode)
    fakehccl.Hccl().rank_size = 2
    communication.init("hccl")
    evaluate_and_train(layer)


def on_a_rank(comm):
    ms.set_device("Ascend")
    communication.init()
    for mode in (ms.PYNATIVE_MODE, ms.GRAPH_MODE):
        ms.set_context(mode=mode)
        evaluate_and_train(nn.SyncBatchNorm)
        evaluate_and_train(mint.nn.SyncBatchNorm)
        evaluate_and_train(lambda features: nn.SyncBatchNorm(features, process_groups=[[0, 1]]))


@pytest.mark.starts_processes
def test_emulated_ranks_evaluate_but_do_not_train():
    fakehccl.run(on_a_rank, 2)


@each_layer
def test_one_rank_trains(layer):
    communication.init("hccl")
    axes = {"axis": (0, 2, 3), "keepdims": True}
    expected = (X - X.mean(**axes)) / X.std(**axes)
    np.testing.assert_allclose(layer(2).set_train()(ms.Tensor(X)).asnumpy(), expected, rtol=1e-4)


@each_layer
def test_training_over_several_ranks_compiles(layer):
    ms.set_device("Ascend")
    ms.set_context(mode=ms.GRAPH_MODE)
    fakehccl.Hccl().rank_size = 2
    with swap_in(compiler=True):
        communication.init()
        assert layer(2).set_train()(ms.Tensor(X)).shape == X.shape
