"""Pipelines of any depth, and their schedules."""

import weakref

import numpy as np
import pytest

import fakehccl
from collectives import Placeholder, kernels
from collectives.sharding import Layout, LayoutError, Mesh, Parameter
from collectives.training import Boundary, Pipeline
from collectives.training.schedules import SCHEDULES
from tests.collectives.kernels.unsharded import finite_differences
from tests.examples.ways import assert_same_bits, emulate

RNG = np.random.default_rng(0)
X, Y, WEIGHTS = *RNG.standard_normal((2, 12, 4)), RNG.standard_normal((4, 4, 4))
# The second is uneven, and the third leaves a rank out.
LAYOUTS = [
    Layout(Mesh(2), (None, 0)),
    Layout(Mesh(2), (None, 0), splits={1: (1, 3)}),
    Layout(Mesh(1, ranks=[1]), (None, None)),
]
BOUNDARIES = [Boundary((None, 4), layout, "float64") for layout in LAYOUTS]


def mean_product(output, labels):
    return kernels.mean(kernels.mul(output, labels))


def one_batch(world, stages, count, schedule, x=X, y=Y):
    pipeline = Pipeline(world, BOUNDARIES[: stages - 1], micro_batches=count, schedule=schedule)
    w = Parameter(pipeline.comm, "w", WEIGHTS[pipeline.stage])
    loss, gradients = pipeline.gradients(
        lambda x: kernels.softmax(kernels.matmul(x, w)), mean_product, x, y
    )
    return None if loss is None else loss.to_global(), gradients[w].to_global()


def unsharded_loss(weights):
    x = X
    for w in weights:
        x = np.exp(x @ w) / np.exp(x @ w).sum(1, keepdims=True)
    return (x * Y).mean()


@pytest.mark.parametrize(("stages", "count"), [(1, 3), (2, 1), (3, 2), (4, 6)])
def test_loss_and_gradients_are_those_of_the_whole_batch(stages, count):
    results, _ = emulate(one_batch, 2 * stages, stages, count, "1f1b")
    expected = finite_differences(unsharded_loss, WEIGHTS[:stages])
    for rank, (loss, gradient) in enumerate(results):
        np.testing.assert_allclose(gradient, expected[rank // 2], atol=1e-9)
        is_last = rank // 2 == stages - 1
        assert loss == (pytest.approx(unsharded_loss(WEIGHTS[:stages])) if is_last else None)
    shuffled = fakehccl.run(one_batch, 2 * stages, args=(stages, count, "gpipe"), seed=stages)
    assert_same_bits(shuffled, results)


@pytest.mark.ranks(4)
def test_a_stage_needs_only_the_data_that_it_reads(comm):
    unknown = Placeholder(X.shape, X.dtype)
    _, gradient = one_batch(comm, 2, 4, "1f1b", *([X, unknown] if comm.rank < 2 else [unknown, Y]))
    expected = finite_differences(unsharded_loss, WEIGHTS[:2])[comm.rank // 2]
    np.testing.assert_allclose(gradient, expected, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gpipe", ["F0 F1 F2 F3 B0 B1 B2 B3"] * 3),
        ("1f1b", ["F0 F1 F2 B0 F3 B1 B2 B3", "F0 F1 B0 F2 B1 F3 B2 B3", "F0 B0 F1 B1 F2 B2 F3 B3"]),
    ],
)
def test_schedules(name, expected):
    tasks = [SCHEDULES[name](stage, 3, 4) for stage in range(3)]
    assert [" ".join(f"{kind[0].upper()}{i}" for kind, i in each) for each in tasks] == expected


@pytest.mark.parametrize(("schedule", "most"), [("gpipe", [6, 6, 6]), ("1f1b", [3, 2, 1])])
def test_1f1b_holds_fewer_activations(schedule, most):
    def program(world):
        pipeline = Pipeline(world, BOUNDARIES[:1] * 2, micro_batches=6, schedule=schedule)
        w, made, alive = Parameter(pipeline.comm, "w", WEIGHTS[0]), [], []

        def forward(x):
            y = kernels.matmul(x, w, strategy=((1, 1), (1, 2)))
            made.append(weakref.ref(y.local))
            alive.append(sum(each() is not None for each in made))
            return y

        pipeline.gradients(forward, mean_product, X, Y)
        return max(alive)

    assert fakehccl.run(program, 6)[::2] == most


def test_micro_batches_share_one_reduction_of_a_gradient():
    def program(world):
        pipeline = Pipeline(world, [], micro_batches=3)
        w = Parameter(pipeline.comm, "w", WEIGHTS[0])
        rows = ((2, 1), (1, 1))
        pipeline.gradients(lambda x: kernels.matmul(x, w, strategy=rows), mean_product, X, Y)

    calls = fakehccl.dry_run(program, size=2).calls
    assert [call.kind for call in calls if call.shape == (4, 4)] == ["all_reduce"]


def test_a_stage_that_ignores_its_input_sends_back_zeros():
    def program(world):
        pipeline = Pipeline(world, BOUNDARIES[:1], micro_batches=3)
        w = Parameter(pipeline.comm, "w", WEIGHTS[0])
        forward = [lambda x: kernels.mul(x, w), lambda x: kernels.relu(w)][pipeline.stage]
        return pipeline.gradients(forward, mean_product, X, Y)[1][w].to_global()

    np.testing.assert_array_equal(fakehccl.run(program, 4)[0], np.zeros((4, 4)))


def run_with(forward=kernels.relu, loss=mean_product, x=X, boundaries=BOUNDARIES[:1], **options):
    def program(world):
        pipeline = Pipeline(world, boundaries, **{"micro_batches": 3, **options})
        pipeline.gradients(forward, loss, x, Y[: len(x)])

    fakehccl.run(program, 4)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"boundaries": BOUNDARIES[:2]}, ValueError, "4 ranks cannot be cut into 3 equal stages"),
        ({"boundaries": 2}, TypeError, "a list with a Boundary between stages, .* not 2"),
        ({"boundaries": [Boundary([4], Layout(Mesh(4), [0]))]}, LayoutError, "only 2 ranks"),
        ({"micro_batches": 0}, ValueError, "micro_batches must be at least 1"),
        ({"micro_batches": 3.0}, TypeError, "micro_batches=3.0 is a float"),
        ({"micro_batches": 5}, ValueError, "12 rows cannot be cut into 5 equal micro-batches"),
        ({"schedule": "zb"}, ValueError, r"one of \('gpipe', '1f1b'\), not 'zb'"),
        ({"x": np.ones((15, 4))}, ValueError, "must have as many rows"),
        ({"x": X[:, :2]}, ValueError, r"returned float64\[4, 2\], but its .* float64\[4, 4\]"),
        ({"forward": lambda x: x.local}, TypeError, "stage 0 must return a ShardedArray"),
        ({"loss": kernels.mul}, ValueError, r"the loss has shape \(4, 4\); make it a scalar"),
    ],
)
def test_bad_pipelines(options, error, message):
    with pytest.raises(error, match=message):
        run_with(**options)


def test_bad_boundaries():
    with pytest.raises(LayoutError, match="cannot have a pending sum"):
        Boundary([4], Layout(Mesh(2), [None], partial=0))
    with pytest.raises(TypeError, match="dtype=object is not supported"):
        Boundary([4], Layout(Mesh(2), [0]), object)
