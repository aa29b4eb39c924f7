import inspect
import runpy
import sys
import warnings

import mindspore as ms
import numpy as np
import pytest
from mindspore import communication, ops
from mindspore.communication import _comm_helper

import fakehccl
from collectives import UnsupportedError
from fakehccl.adapters.mindspore import compile_ranks, swap_in
from fakehccl.emulation.choice import default_engine
from tests.fakehccl.adapters.mindspore.networks import Product, ones, shard_over

pytestmark = pytest.mark.mindspore


def snapshot():
    """Every attribute of MindSpore's modules, and of the classes in them."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name.startswith(("mindspore", "hccl_test")):
            for key, value in vars(module).items():
                found[name, key] = value
                if inspect.isclass(value):
                    found |= {(name, key, inner): v for inner, v in vars(value).items()}
    return found


def changes(before):
    after = snapshot()
    return [key for key in before | after if before.get(key, key) is not after.get(key, key)]


def test_leaving_restores_everything_even_after_an_error():
    swap_in().close()  # imports what it patches
    before = snapshot()

    def use_and_fail():
        with swap_in():
            communication.init("mccl")
            swap_in(compiler=True).close()
            assert changes(before)
            raise KeyError

    with pytest.raises(KeyError):
        use_and_fail()
    assert changes(before) == []


def test_another_mindspore_is_refused_and_left_as_it_was(monkeypatch):
    swap_in().close()
    monkeypatch.delattr(_comm_helper._ExistingGroup, "GROUP_RANKS")
    before = snapshot()
    with pytest.raises(UnsupportedError, match=r"made for MindSpore 2\.10.*GROUP_RANKS"):
        swap_in()
    assert changes(before) == []


def test_ranks_start_from_the_callers_settings_and_then_have_their_own(compiler):
    def program(comm):
        inherited = ms.get_context("mode"), ms.get_context("device_target"), ms.get_seed()
        ms.set_seed(comm.rank)
        ms.set_context(mode=comm.rank % 2)
        comm.barrier()
        own = ms.get_context("mode"), ms.get_seed()
        ms.set_context(mode=ms.GRAPH_MODE)
        net = Product(ms.Tensor(np.arange(64.0).repeat(32).reshape(64, 32), ms.float32), CUT, ROWS)
        net.compile(ones(32, 32))
        return inherited, own, net.w1.asnumpy()[0, 0]

    assert (ones(2) + 1).sum().item() == 4  # after this, a fork would hang
    ms.set_seed(7)
    ms.set_device("Ascend")
    shard_over(2)
    inherited = ms.GRAPH_MODE, "Ascend", 7
    assert fakehccl.run(program, 2) == [(inherited, (0, 0), 0), (inherited, (1, 1), 32)]


CUT, ROWS = ((1, 1), (2, 1)), ((1, 2),)


@pytest.mark.parametrize(
    "choose",
    [lambda: ms.set_device("Ascend", 3), lambda: ms.set_context(device_target="Ascend")],
)
def test_ascend_is_served_on_the_cpu(swapped, choose):
    choose()
    ms.set_context(max_device_memory="28GB", ascend_config={"precision_mode": "force_fp32"})
    assert ms.get_context("device_target") == ms.get_current_device().device_target == "Ascend"
    net = ms.nn.Dense(2, 1, weight_init="ones", bias_init="zeros")
    optimizer = ms.nn.Adam(net.trainable_params(), learning_rate=0.5)
    optimizer(ms.grad(net, None, optimizer.parameters)(ones(1, 2)))
    ms.runtime.synchronize()
    assert ones(1).to("Ascend").move_to("Ascend").item() == 1
    assert ms.jit(to_half)(ones(1)).dtype == to_half(ones(1)).dtype == ms.float16
    np.testing.assert_allclose(net.weight.asnumpy(), [[0.5, 0.5]], 1e-5)


def test_a_data_sink_goes_round_its_dataset(swapped):
    dataset = ms.dataset.NumpySlicesDataset([1.0, 2.0, 3.0], ["x"], shuffle=False)
    sink = ms.data_sink(double, dataset, sink_size=2)
    assert [sink().item() for _ in range(3)] == [4, 2, 6]


def test_in_place_methods_write_as_on_ascend(swapped):
    weight = ms.Parameter(ms.Tensor([[4.0, 6.0], [8.0, 10.0]]))
    assert weight.add_(ones(2, 2), alpha=-2).div_(2).mul_(3) is weight
    weight[1].sub_(1)
    assert weight.asnumpy().tolist() == [[3, 6], [8, 11]]
    assert ms.grad(lambda x: (x * 2).mul_(x).sum())(ms.Tensor([3.0])).item() == 12
    with pytest.raises(UnsupportedError, match="cannot apply add_ to this view"):
        weight.T.add_(1)


def total(x):
    return ops.AllReduce()(x) + communication.get_group_size()


def to_half(x):
    return x.to(ms.float16)


def double(x):
    return x * 2


def test_eager_graphs_are_announced_once_and_local_ones_still_compile(swapped, capfd, tmp_path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert ms.jit(double)(ones(1)).item() == 2
        assert not caught
        assert [ms.jit(total)(ones(1)).item() for _ in range(2)] == [2, 2]
    [warning] = caught
    assert ("runs eagerly" in str(warning.message), warning.filename) == (True, __file__)
    assert "ERROR" not in capfd.readouterr().err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("statement", "engine"),
    [
        ("import mindspore.ops.communication", "process"),
        ("from mindspore.ops import communication", "process"),
        ("from mindspore.ops.communication import all_reduce", "process"),
        ("from mindspore.ops import all_reduce", "process"),
        ("from mindspore.mint import distributed", "process"),
        ("from mindspore.communication import init", "process"),
        ("from mindspore import ops", "thread"),
    ],
)
def test_importing_a_module_of_collectives_chooses_process_ranks(statement, engine, tmp_path):
    (path := tmp_path / "program.py").write_text(f"{statement}\ndef program(comm): pass\n")
    assert default_engine(runpy.run_path(str(path))["program"]) == engine


def test_a_compile_leaves_no_rank_or_size_behind():
    def total(x):
        return ms.ops.AllReduce()(x)

    def build(comm):
        ms.jit(total)(ms.Tensor([1.0]))

    try:
        for size in (2, 4):
            (call,) = compile_ranks(build, size)[-1].calls
            assert len(call.world_ranks) == size
        with swap_in(compiler=True):
            assert (ms.communication.get_rank(), ms.communication.get_group_size()) == (0, 1)
        ms.set_auto_parallel_context(device_num=4, global_rank=3)
        with swap_in(compiler=True):
            assert (ms.communication.get_rank(), ms.communication.get_group_size()) == (3, 4)
    finally:
        ms.reset_auto_parallel_context()
