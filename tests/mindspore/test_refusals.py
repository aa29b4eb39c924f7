import mindspore as ms
import numpy as np
import pytest
from mindspore import communication, nn, ops
from mindspore.communication import comm_func
from mindspore.mint import distributed
from mindspore.ops.function import comm_func as ops_comm_func

import fakehccl
from collectives import MismatchError, UnsupportedError

pytestmark = [pytest.mark.mindspore, pytest.mark.usefixtures("swapped")]


def assert_refused(attempt, message):
    """Each rank is refused, and MindSpore's gradients and collectives still work afterwards."""

    def program(comm):
        with pytest.raises(UnsupportedError, match=message):
            attempt(ms.Tensor([[1.0, 2.0], [3.0, 4.0]]))
        gradient = ms.grad(lambda x: (x * x).sum())(ms.Tensor([comm.rank + 1.0]))
        weight = ms.Parameter(gradient)
        distributed.all_reduce(weight)
        return weight.item()

    assert fakehccl.run(program, 2) == [6.0, 6.0]


def by_operator(x):
    return ops.AllReduce()(x * 2)


def by_function(x):
    return comm_func.all_gather_into_tensor(x)[0]


def in_place(x):
    y = x * 2
    distributed.all_reduce(y)
    return y


class Reducing(nn.Cell):
    def __init__(self):
        super().__init__()
        self.reduce = ops.AllReduce()

    def construct(self, x):
        return self.reduce(x)


class ReducingBackward(nn.Cell):
    def construct(self, x):
        return x * 1

    def bprop(self, x, out, dout):
        return (ops.AllReduce()(dout),)


@pytest.mark.parametrize(
    "attempt",
    [
        lambda x: ms.grad(by_operator)(x),
        lambda x: ms.value_and_grad(by_function)(x),
        lambda x: ms.grad(in_place)(x),
        lambda x: ms.vjp(by_operator, x)[1](x),
        lambda x: ops.GradOperation()(Reducing())(x),
        lambda x: Reducing().set_grad()(x),
        lambda x: ms.grad(ReducingBackward())(x),
    ],
)
def test_gradients_through_a_collective(attempt):
    assert_refused(attempt, "cannot differentiate a collective")


def in_graph_mode(x):
    ms.set_context(mode=ms.GRAPH_MODE)
    try:
        return Reducing()(x)
    finally:
        ms.set_context(mode=ms.PYNATIVE_MODE)


def in_a_branch(x):
    return ops.AllReduce()(x) if x.sum() > 0 else x


@pytest.mark.parametrize(
    "attempt",
    [
        lambda x: ms.jit(by_operator)(x),
        lambda x: ms.jit(by_function)(x),
        lambda x: ms.jit(in_place)(x),
        lambda x: ms.jit(in_a_branch)(x),
        lambda x: ms.jit(Reducing())(x),
        lambda x: ms.grad(ms.jit(by_operator))(x),
        lambda x: ms.jvp(by_operator, x, x),
        in_graph_mode,
    ],
)
def test_a_collective_in_a_graph(attempt):
    assert_refused(attempt, "cannot serve .* under ms.jit or GRAPH_MODE")


@pytest.mark.parametrize("mode", ["trace", "bytecode"])
def test_other_ways_to_capture(mode):
    assert_refused(lambda x: ms.jit(by_operator, capture_mode=mode)(x), "capture_mode")


def add_rank(x):
    return x + communication.get_rank()


def add_size(x):
    return x + communication.get_group_size()


def add_ops_size(x):
    return x + ops_comm_func.get_cache_group_size()


@pytest.mark.parametrize("function", [add_rank, add_size, add_ops_size])
def test_one_ranks_answer_is_never_compiled_into_a_graph_that_ranks_share(function):
    assert_refused(ms.jit(function), "about ranks or sizes under ms.jit")


def test_two_ranks_cannot_be_in_the_middle_of_a_gradient():
    def program(comm):
        ms.grad(lambda x: comm.barrier() or x * x)(ms.Tensor([1.0]))

    with pytest.raises(UnsupportedError, match=r"another rank waits .* middle of a gradient"):
        fakehccl.run(program, 2)


def test_a_cell_still_runs_forward_after_its_gradient_was_refused():
    cell, x = Reducing(), ms.Tensor([2.0])
    with pytest.raises(UnsupportedError, match="cannot differentiate"):
        ms.grad(cell)(x)
    assert cell(x).item() == 2.0


def test_jit_still_serves_local_work():
    @ms.jit
    def double(x):
        return x * 2

    def program(comm):
        return ops.AllReduce()(double(ms.Tensor([comm.rank + 1.0]))).item()

    assert fakehccl.run(program, 2) == [6.0, 6.0]


@pytest.mark.parametrize(
    ("name", "attempt"),
    [
        ("AlltoAll", lambda x: ops.AlltoAll(2, 0, 1)(x)),
        ("Reduce", lambda x: ops.Reduce(0)(x)),
        ("Send", lambda x: ops.Send(0, 1)(x)),
        ("Receive", lambda x: ops.Receive(0, 1, [2], ms.float32)()),
        ("CollectiveScatter", lambda x: ops.CollectiveScatter(0)(x)),
        ("InnerCommIsend", lambda x: comm_func.isend(x, 1)),
        ("DistCommReduce", lambda x: distributed.reduce(x, 0)),
        ("DistCommAllToAllVSingle", lambda x: distributed.all_to_all_single(x + 0, x)),
        ("all_gather_matmul", lambda x: ops.all_gather_matmul(x, x, "hccl_world_group", 2)),
        ("TCPStore", lambda x: distributed.TCPStore("127.0.0.1", 0, 2, True)),
    ],
)
def test_what_is_not_served(name, attempt):
    assert_refused(attempt, f"does not serve MindSpore's {name}")


@pytest.mark.parametrize("view", [lambda x: x[0], lambda x: x[1], lambda x: x.T])
def test_a_result_is_never_lost_in_a_view(view):
    assert_refused(lambda x: distributed.all_reduce(view(x)), "a slice or a transpose")


@pytest.mark.parametrize("output", [np.zeros(3, np.float32), np.zeros(4, np.int32)])
def test_an_output_that_does_not_fit(output):
    def program(comm):
        distributed.all_gather_into_tensor(ms.Tensor(output), ms.Tensor([1.0, 2.0]))

    with pytest.raises(ValueError, match=rf"holds {output.size} .* the result is 4 of float32"):
        fakehccl.run(program, 2)


def test_a_call_refused_on_one_rank_never_pairs_with_its_next():
    def program(comm):
        x = ms.Tensor([1.0])
        if comm.rank == 0:
            with pytest.raises(UnsupportedError):
                ms.grad(by_operator)(x)
        ops.AllReduce()(x)

    with pytest.raises(MismatchError, match="all_reduce was refused"):
        fakehccl.run(program, 2)
