import mindspore as ms
import numpy as np
import pytest
from mindspore import ops
from mindspore.mint import distributed

import fakehccl
from collectives import UnsupportedError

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


@pytest.mark.parametrize(
    ("name", "attempt"),
    [
        ("all_gather_matmul", lambda x: ops.all_gather_matmul(x, x, "hccl_world_group", 2)),
        ("TCPStore", lambda x: distributed.TCPStore("127.0.0.1", 0, 2, True)),
    ],
)
def test_what_is_not_served(name, attempt):
    assert_refused(attempt, f"does not serve MindSpore's {name}")


@pytest.mark.parametrize("view", [lambda x: x.T])
def test_a_result_is_never_lost_in_a_view(view):
    assert_refused(lambda x: distributed.all_reduce(view(x)), "a transpose")


@pytest.mark.parametrize("output", [np.zeros(3, np.float32), np.zeros(4, np.int32)])
def test_an_output_that_does_not_fit(output):
    def program(comm):
        distributed.all_gather_into_tensor(ms.Tensor(output), ms.Tensor([1.0, 2.0]))

    with pytest.raises(ValueError, match=rf"holds {output.size} .* the result is 4 of float32"):
        fakehccl.run(program, 2)
