"""The collectives of a compiled graph, as calls."""

import math

import mindspore as ms
import pytest
from mindspore import nn, ops
from mindspore.communication import create_group, get_rank

import collectives
import fakehccl
from collectives import DeadlockError, MismatchError, UnsupportedError
from fakehccl.adapters.mindspore import compile_ranks
from tests.fakehccl.adapters.mindspore.networks import (
    Product,
    TwoProducts,
    TwoStages,
    Update,
    ones,
    shard_over,
    train_pipeline,
)
from tests.support.launcher import status_of

pytestmark = [pytest.mark.mindspore, pytest.mark.usefixtures("compiler")]


def moves(run):
    return [call for call in run.calls if call.kind != "group"]


def contract(comm):
    """Each rank has a quarter of the summed dim, and half of the rows."""
    shard_over(8)
    net = Product(ones(64, 32), ((2, 4), (1, 4)), ((2, 1),))
    net.compile(ones(32, 32))
    return net


def test_a_dry_run_lists_a_graphs_calls():
    total, gathered = moves(fakehccl.dry_run(contract, 8, 5))
    assert (str(total), total.world_ranks) == ("all_reduce(float32[16, 64], op=sum)", (4, 5, 6, 7))
    assert (str(gathered), gathered.world_ranks) == ("all_gather(float32[16, 64])", (1, 5))
    assert total.site[0] == __file__


def test_each_step_makes_the_calls_once():
    def three_steps(comm):
        net = contract(comm)
        for _ in range(3):
            net(ones(32, 32))

    kinds = [call.kind for call in moves(fakehccl.dry_run(three_steps, 8, 5))]
    assert kinds == ["all_reduce", "all_gather"] * 3


def test_a_change_of_layout_is_one_all_to_all():
    def predict(comm):
        shard_over(8, enable_alltoall=True)
        ms.Model(Update()).predict(ones(32, 128))

    change, output = moves(fakehccl.dry_run(predict, 8, 3))
    assert (change.kind, output.kind) == ("all_to_all", "all_gather")
    assert sum(change.recv_counts) - change.recv_counts[3] == 448


def test_a_world_of_one_size_leaves_nothing_behind_for_the_next():
    def gather_then_cut(comm, relu):
        shard_over(comm.size)
        Product(None, ((comm.size, 1), (1, 1)), (relu,)).compile(ones(32, 32))

    for size in (2, 16, 4):
        first = moves(fakehccl.dry_run(gather_then_cut, size, 1, args=((1, size),)))[0]
        assert (first.shape, first.result_shape) == ((32 // size, 64), (32, 64))
        with pytest.raises(RuntimeError):
            fakehccl.dry_run(gather_then_cut, size * 2, args=((1, 3),))


def test_a_chip_refuses_a_graphs_call():
    dtype = ms.Tensor([1], ms.bfloat16).asnumpy().dtype
    with pytest.raises(UnsupportedError, match=r"group\(\[0, 4\]\).* within devices 0-3 or 4-7"):
        fakehccl.dry_run(contract, 8, chip="910")
    fakehccl.Hccl().chip = "910"
    shard_over(8)
    with pytest.raises(UnsupportedError, match="910 cannot reduce bfloat16"):
        Product(ones(64, 32, dtype=dtype), ((1, 8), (1, 8)), ((1, 1),))(ones(32, 32, dtype=dtype))


def test_sixteen_ranks_of_a_pipeline_match_and_can_be_priced(tmp_path, capsys):
    def train(comm):
        shard_over(16, pipeline_stages=2)
        train_pipeline(TwoStages(), 32, 96)

    trace = collectives.Trace()
    runs = compile_ranks(train, 16, trace=trace)
    messages = [call for call in runs[8].calls if call.kind in ("send", "recv")]
    assert {call.world_ranks for call in messages} == {(0, 8)}
    # The stage's 8 ranks share each of the 4 micro-batches.
    assert {math.prod(call.shape) for call in messages} == {32 * 16 // 4 // 8}
    assert "".join(call.kind[0] for call in messages) == "rsrsrsrs"  # 1F1B
    assert trace.calls(8) == runs[8].calls
    trace.save(tmp_path / "graph.json")
    assert status_of(["trace", "graph.json", "--chip", "910B"]) == 0
    assert "estimate" in capsys.readouterr().out.lower()


def small_pipeline(comm, rows, micro_batches):
    shard_over(2, pipeline_stages=2)
    train_pipeline(TwoProducts(), rows[comm.rank], 8, micro_batches=micro_batches[comm.rank])


def test_stages_that_disagree_on_the_batch():
    with pytest.raises(MismatchError, match=r"(?s)send\(float32\[2, 4\].*recv\(float32\[4, 4\]"):
        compile_ranks(small_pipeline, 2, args=((8, 16), (4, 4)))


def test_stages_that_disagree_on_the_number_of_micro_batches():
    with pytest.raises(DeadlockError, match=r"(?s)rank 0 .*send.*networks\.py"):
        compile_ranks(small_pipeline, 2, args=((8, 4), (4, 2)))


class Swap(nn.Cell):
    def __init__(self, peer, is_ordered):
        super().__init__()
        self.send, self.receive = ops.Send(0, peer), ops.Receive(0, peer, [2], ms.float32)
        self.is_ordered = is_ordered

    def construct(self, x):
        sent = self.send(x)
        return ops.depend(self.receive(sent if self.is_ordered else x), sent)


def test_two_sends_deadlock_only_if_the_graph_puts_them_first():
    def build(comm, is_ordered):
        Swap(1 - comm.rank, is_ordered).compile(ones(2))

    assert len(compile_ranks(build, 2, args=(False,))[0].calls) == 2
    with pytest.raises(DeadlockError, match="ranks 0 and 1 wait for each other"):
        compile_ranks(build, 2, args=(True,))


class Messages(nn.Cell):
    def __init__(self, rank, tags):
        super().__init__()
        self.operators = [
            ops.Receive(tag, 0, [2], ms.float32) if rank else ops.Send(tag, 1) for tag in tags
        ]

    def construct(self, x):
        for operator in self.operators:
            x = ops.depend(x, operator(x))
        return x


def pass_messages(comm, sent, received, is_sharded=False):
    if is_sharded:
        shard_over(2)
    Messages(comm.rank, received if comm.rank else sent).compile(ones(2))


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize(("sent", "received"), [([3], [4]), ([3, 4], [4, 3])])
def test_a_receive_that_meets_another_tag(sent, received, is_sharded):
    compile_ranks(pass_messages, 2, args=(sent, sent, is_sharded))
    with pytest.raises(MismatchError, match=r"(?s)send\(.*tag=3.*recv\(.*tag=4.*ignore tags"):
        compile_ranks(pass_messages, 2, args=(sent, received, is_sharded))


def test_with_the_waiver_messages_match_by_tag():
    def build(comm):
        first, second = Messages(comm.rank, [4, 3] if comm.rank else [3, 4]).operators

        @ms.jit
        def unordered(x):
            return first(x), second(x)

        unordered(ones(2))

    with pytest.raises(MismatchError, match='waive="tags"'):
        compile_ranks(build, 2)
    runs = compile_ranks(build, 2, waive="tags")
    assert [[call.tag for call in run.calls] for run in runs] == [[3, 4], [4, 3]]


def test_a_world_that_the_chip_cannot_form_can_be_waived():
    with pytest.raises(fakehccl.RankTableError, match='waive="rank-table"'):
        compile_ranks(lambda comm: None, 33, chip="310P")
    assert len(compile_ranks(lambda comm: None, 33, chip="310P", waive="rank-table")) == 33


def test_data_parallel_training_and_groups_of_ones_own():
    class Net(nn.Cell):
        def __init__(self):
            super().__init__()
            self.dense, self.total = nn.Dense(4, 2), ops.AllReduce(group="pair")

        def construct(self, x):
            return self.total(self.dense(x))

    def build(comm):
        ms.set_auto_parallel_context(parallel_mode="data_parallel")
        create_group("pair", [get_rank() % 2, get_rank() % 2 + 2])
        net = Net()
        nn.TrainOneStepCell(net, nn.SGD(net.trainable_params())).compile(ones(3, 4))

    found = [(call.shape, call.world_ranks) for call in moves(compile_ranks(build, 4)[3])]
    assert found[:2] == [((3, 2), (1, 3))] * 2
    assert sorted(found[2:]) == [((2,), (0, 1, 2, 3)), ((2, 4), (0, 1, 2, 3))]


def test_a_huge_call_is_matched_with_no_memory():
    def terabyte(x):
        return ops.AllReduce()(ops.broadcast_to(x, (2**19, 2**19)))

    runs = compile_ranks(lambda comm: ms.jit(terabyte)(ones(1)).shape, 2)
    assert [run.result for run in runs] == [(2**19, 2**19)] * 2


def in_a_branch(x):
    return ops.AllReduce()(x) if x.sum() > 0 else x


def before_a_loop(x):
    x = ops.AllReduce()(x)
    while x.sum() < 10:
        x = x * 2
    return x


def by_computed_sizes(x):
    sizes = x.astype(ms.int64)
    return ops.AlltoAllV()(x, sizes, sizes)


@pytest.mark.parametrize(
    ("function", "reason"),
    [(in_a_branch, "branch or loop"), (by_computed_sizes, "sizes from a tensor")],
)
def test_calls_that_depend_on_values_are_never_guessed(function, reason):
    with pytest.raises(UnsupportedError, match=reason):
        fakehccl.dry_run(lambda comm: ms.jit(function)(ones(2)), 2)


def test_a_call_before_a_loop_is_made_once():
    run = fakehccl.dry_run(lambda comm: ms.jit(before_a_loop)(ones(2)), 2)
    assert [call.kind for call in run.calls] == ["all_reduce"]


def test_a_graph_of_another_rank_is_refused():
    def build(comm):
        shard_over(8, global_rank=0)
        Product().compile(ones(32, 32))

    with pytest.raises(ValueError, match="rank 1 has compiled the graph of rank 0"):
        compile_ranks(build, 8)
