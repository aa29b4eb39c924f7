import mindspore as ms
import ml_dtypes
import numpy as np
import pytest
from mindspore import communication, nn, ops
from mindspore.communication import comm_func
from mindspore.mint import distributed
from mindspore.ops import communication as ops_communication

import collectives
import fakehccl

pytestmark = [pytest.mark.mindspore, pytest.mark.usefixtures("swapped")]

WORLD = "hccl_world_group"


def data(rank, dtype=np.float32):
    return (np.arange(12).reshape(4, 3) * (rank + 1) - 5 * rank).astype(dtype)


def zeros(*shape):
    return ms.Tensor(np.zeros(shape, np.float32))


def filled(call, output, *args, **kwargs):
    assert call(output, *args, **kwargs) is None
    return ops.cat(output) if isinstance(output, list) else output


def waited(call, output, *args, **kwargs):
    call(output, *args, **kwargs, async_op=True).wait()
    return output


def awaited(pair):
    output, handle = pair
    handle.wait()
    return output


def in_place_forms(api):
    def gather_list(x, g, n, root):
        return filled(api.all_gather, [zeros(4, 3) for _ in range(n)], x, g)

    def scatter_list(x, g, n, root):
        parts = [ms.Tensor(part) for part in np.split(x.asnumpy(), n)]
        return filled(api.reduce_scatter, zeros(4 // n, 3), parts, group=g)

    return [
        ("sum", lambda x, g, n, root: filled(api.all_reduce, x, group=g)),
        ("max", lambda x, g, n, root: waited(api.all_reduce, x, "max", g)),
        ("gather", lambda x, g, n, root: filled(api.all_gather_into_tensor, zeros(4 * n, 3), x, g)),
        ("gather", gather_list),
        (
            "scatter",
            lambda x, g, n, root: waited(api.reduce_scatter_tensor, zeros(4 // n, 3), x, group=g),
        ),
        ("scatter", scatter_list),
        ("broadcast", lambda x, g, n, root: filled(api.broadcast, x, root, g)),
    ]


FORMS = [
    ("sum", lambda x, g, n, root: ops.AllReduce(group=g)(x)),
    ("max", lambda x, g, n, root: ops.AllReduce(ops.ReduceOp.MAX, g)(x)),
    ("gather", lambda x, g, n, root: ops.AllGather(g)(x)),
    ("scatter", lambda x, g, n, root: ops.ReduceScatter(group=g)(x)),
    ("broadcast", lambda x, g, n, root: ops.Broadcast(1, g)((x,))[0]),
    ("sum", lambda x, g, n, root: comm_func.all_reduce(x, group=g)[0]),
    ("max", lambda x, g, n, root: awaited(comm_func.all_reduce(x, "max", g, async_op=True))),
    ("gather", lambda x, g, n, root: comm_func.all_gather_into_tensor(x, g)[0]),
    ("scatter", lambda x, g, n, root: comm_func.reduce_scatter_tensor(x, group=g)[0]),
    ("broadcast", lambda x, g, n, root: comm_func.broadcast(x, root, g)),
    *in_place_forms(distributed),
    *in_place_forms(ops_communication),
]


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("kind", "form"), FORMS)
def test_forward_collectives_match_numpy(kind, form, stride):
    def program(comm):
        members = list(range(comm.rank % stride, 4, stride))
        if stride > 1:
            communication.create_group("column", members)
        group = "column" if stride > 1 else WORLD
        return form(ms.Tensor(data(comm.rank)), group, len(members), members[1]).asnumpy()

    for rank, result in enumerate(fakehccl.run(program, 4, seed=stride)):
        inputs = [data(member) for member in range(rank % stride, 4, stride)]
        expected = {
            "sum": sum(inputs),
            "max": np.max(inputs, axis=0),
            "gather": np.concatenate(inputs),
            "scatter": np.split(sum(inputs), len(inputs))[rank // stride],
            "broadcast": inputs[1],
        }
        np.testing.assert_array_equal(result, expected[kind], strict=True)


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.float16, ml_dtypes.bfloat16])
def test_dtypes_are_kept(dtype):
    def program(comm):
        x = ms.Tensor(data(comm.rank, dtype))
        results = [
            ops.AllReduce()(x),
            comm_func.all_reduce(x)[0],
            filled(distributed.all_reduce, x),
        ]
        assert {result.dtype for result in results} == {x.dtype}
        return [result.astype(ms.float32).asnumpy() for result in results]

    for results in fakehccl.run(program, 2):
        np.testing.assert_array_equal(results, [data(0) + data(1)] * 3)


def test_scalars_and_transposed_inputs():
    def program(comm):
        loss = ms.Tensor(comm.rank + 0.5)
        gathered = comm_func.all_gather_into_tensor(loss)[0]
        distributed.all_reduce(loss)
        total = ops.AllReduce()(ms.Tensor(data(comm.rank)).T)
        np.testing.assert_array_equal(total.asnumpy(), (data(0) + data(1)).T)
        return loss.shape, loss.item(), gathered.asnumpy().tolist()

    assert fakehccl.run(program, 2) == [((), 2.0, [0.5, 1.5])] * 2


def test_uneven_lists_and_objects():
    def program(comm):
        parts, objects = [zeros(1, 3), zeros(2, 3)], [None, None]
        own = ms.Tensor(data(comm.rank)[: comm.rank + 1])
        gathered = filled(distributed.all_gather, parts, own).asnumpy()
        np.testing.assert_array_equal(gathered, np.concatenate([data(0)[:1], data(1)[:2]]))
        doubled = filled(distributed.reduce_scatter, zeros(*own.shape), parts)
        np.testing.assert_array_equal(doubled.asnumpy(), 2 * own.asnumpy())
        distributed.all_gather_object(objects, {"rank": comm.rank})
        return objects

    assert fakehccl.run(program, 2) == [[{"rank": 0}, {"rank": 1}]] * 2


def test_an_async_result_is_poison_until_it_is_waited_on():
    def program(comm):
        output, handle = comm_func.all_reduce(ms.Tensor([1.0]), async_op=True)
        distributed.barrier()
        early = output.item()
        handle.wait()
        return np.isnan(early), output.item()

    assert fakehccl.run(program, 2) == [(True, 2.0)] * 2


def test_data_parallel_training_matches_numpy():
    inputs = np.random.default_rng(0).normal(size=(2, 4, 3)).astype(np.float32)

    def train(comm):
        net = nn.Dense(3, 1, weight_init=comm.rank + 1.0, has_bias=False)
        distributed.broadcast(net.weight, 0)
        optimizer = nn.SGD(net.trainable_params(), learning_rate=0.1)
        reducer = nn.DistributedGradReducer(optimizer.parameters, mean=True)
        gradient = ms.grad(lambda x: (net(x) ** 2).mean(), None, optimizer.parameters)
        for _ in range(3):
            optimizer(reducer(gradient(ms.Tensor(inputs[comm.rank]))))
        return net.weight.asnumpy()[0]

    x, weight = inputs.reshape(8, 3), np.ones(3)
    for _ in range(3):
        weight -= 0.1 * 2 * x.T @ (x @ weight) / 8
    np.testing.assert_allclose(fakehccl.run(train, 2), [weight] * 2, rtol=1e-5)


def test_a_mismatch_names_the_users_line():
    def program(comm):
        ops.AllReduce()(zeros(2 + comm.rank))

    with pytest.raises(collectives.MismatchError, match=r"float32\[3\].*test_collectives\.py:\d+"):
        fakehccl.run(program, 2)


def test_chip_limits_reach_mindspore():
    with pytest.raises(collectives.UnsupportedError, match="910 cannot reduce bfloat16"):
        fakehccl.run(lambda comm: ops.AllReduce()(ms.Tensor([1], ms.bfloat16)), 2, chip="910")


def test_a_lone_rank_gets_no_invented_tensor():
    assert ops.AllReduce()(ms.Tensor([3.0])).item() == 3.0
    fakehccl.Hccl().rank_size = 8
    for call in (ops.AllReduce(), comm_func.all_reduce, distributed.all_reduce):
        with pytest.raises(collectives.PlaceholderError, match=r"(?s)all_reduce.*fakehccl\.run"):
            call(ms.Tensor([3.0]))
