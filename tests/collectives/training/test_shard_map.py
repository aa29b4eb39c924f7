"""Per-rank code: each call's transpose and each numpy derivative, against one device."""

import numpy as np
import pytest

import fakehccl
from collectives import MismatchError, Placeholder, PlaceholderError, kernels
from collectives.sharding import Layout, LayoutError, Mesh, Parameter, ShardedArray
from collectives.training import GradientError, Tape, custom_gradient, shard_map, stop_gradient
from fakehccl.testing import check_gradients

RNG = np.random.default_rng(0)
X = RNG.standard_normal((3, 6, 3))
STACKED = Layout(Mesh(3), (0, None, None))
SIZES = [1, 0, 5]
# COUNTS[i][j] rows go from rank i to rank j.
COUNTS = np.array([[1, 2, 3], [0, 6, 0], [4, 1, 1]])


def routed(x, to):
    parts = [np.split(x[i], np.cumsum(COUNTS[i])[:-1])[to] for i in range(3)]
    return np.concatenate(parts)


def part(x, rank, sizes=(2, 2, 2)):
    return np.split(x, np.cumsum(sizes)[:-1])[rank]


def one_way(comm, x):
    if comm.rank == 0:
        return comm.send(x * x, 2, tag=3)
    return comm.recv(0 if comm.rank == 2 else None, like=x, tag=3)


def ignored_message(comm, x):
    arrived = comm.sendrecv(
        np.ones((6, 3)) if comm.rank == 0 else x, (comm.rank + 1) % 3, (comm.rank - 1) % 3
    )
    return x if comm.rank == 2 else arrived * x


def integers_one_way(comm, x):
    if comm.rank == 0:
        return comm.sendrecv(np.arange(3), 1, 1, like=x)
    return x * comm.sendrecv(x, 0, 0, like=np.arange(3)) if comm.rank == 1 else None


@custom_gradient
def summed_sine(comm, x):
    return comm.all_reduce(np.sin(x)), lambda grad: comm.all_reduce(grad) * np.cos(x)


FOLDS = {"sum": np.sum, "avg": np.mean, "max": np.max, "min": np.min, "prod": np.prod}
# What a rank does with its x, and what rank r then has, in terms of all ranks' x.
CALLS = {
    **{
        f"all_reduce {op}": (lambda c, x, op=op: c.all_reduce(x, op), lambda x, r, f=f: f(x, 0))
        for op, f in FOLDS.items()
    },
    "reduce": (lambda c, x: c.reduce(x, root=1), lambda x, r: x.sum(0) if r == 1 else None),
    "reduce max": (lambda c, x: c.reduce(x, "max"), lambda x, r: x.max(0) if r == 0 else None),
    "reduce_scatter": (lambda c, x: c.reduce_scatter(x, axis=1), lambda x, r: x.sum(0)[:, [r]]),
    "uneven reduce_scatter": (
        lambda c, x: c.reduce_scatter(x, "avg", sizes=SIZES),
        lambda x, r: part(x.mean(0), r, SIZES),
    ),
    "broadcast": (
        lambda c, x: c.broadcast(x if c.rank else Placeholder(x.shape, x.dtype), 2),
        lambda x, r: x[2],
    ),
    "all_gather": (lambda c, x: c.all_gather(x, axis=-1), lambda x, r: np.hstack(x)),
    "uneven all_gather": (
        lambda c, x: c.all_gather(x[: SIZES[c.rank]], sizes=SIZES),
        lambda x, r: np.vstack([x[0, :1], x[2, :5]]),
    ),
    "gather": (lambda c, x: c.gather(x, 1, axis=1), lambda x, r: np.hstack(x) if r == 1 else None),
    "uneven gather": (
        lambda c, x: c.gather(x[: SIZES[c.rank]], sizes=SIZES),
        lambda x, r: None if r else np.vstack([x[0, :1], x[2, :5]]),
    ),
    "scatter": (lambda c, x: c.scatter(x, 1, sizes=SIZES), lambda x, r: part(x[1], r, SIZES)),
    "all_to_all": (
        lambda c, x: c.all_to_all(x, concat_axis=1),
        lambda x, r: np.hstack([part(each, r) for each in x]),
    ),
    "uneven all_to_all": (
        lambda c, x: c.all_to_all(x, send_sizes=COUNTS[c.rank], recv_sizes=COUNTS[:, c.rank]),
        routed,
    ),
    "all_to_all that asks for sizes": (
        lambda c, x: c.all_to_all(x, send_sizes=COUNTS[c.rank]),
        routed,
    ),
    "all_to_all that asks, across axes": (
        lambda c, x: c.all_to_all(x[:, : c.rank + 1], concat_axis=1, send_sizes=SIZES),
        lambda x, r: np.hstack([part(x[i, :, : i + 1], r, SIZES) for i in range(3)]),
    ),
    "shift": (
        lambda c, x: c.sendrecv(x, [1, 2, None][c.rank], [None, 0, 1][c.rank]),
        lambda x, r: x[r - 1] if r else None,
    ),
    "send": (one_way, lambda x, r: x[0] ** 2 if r == 2 else None),
    "ignored message": (ignored_message, lambda x, r: x[0] * x[2] if r == 0 else x[r]),
    "integers one way": (integers_one_way, lambda x, r: [x[1], x[1] * np.arange(3), None][r]),
    "group": (
        lambda c, x: c.group([2, 0]).all_gather(x) if c.rank != 1 else None,
        lambda x, r: np.vstack([x[2], x[0]]) if r != 1 else None,
    ),
    "custom": (summed_sine, lambda x, r: np.sin(x).sum(0)),
}


def score(y, rank):
    """A scalar in which each element of each rank has another weight."""
    if y is None:
        return np.zeros(())
    return (np.sin(y) * np.random.default_rng(rank).standard_normal(y.shape)).sum()


def assert_as_on_one_device(comm, on_rank, expected):
    x = ShardedArray.from_global(comm, X, STACKED)
    terms = Layout(Mesh(3), (), partial=0)
    with Tape() as tape:
        loss = shard_map(lambda c, x: score(on_rank(c, x[0]), c.rank), STACKED, terms)(x)

    def plain(x):
        return sum(score(expected(x, rank), rank) for rank in range(3))

    np.testing.assert_allclose(loss.to_global(), plain(X), rtol=1e-12)
    check_gradients(plain, [x], tape.gradients(loss, [x]), rtol=1e-7)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", CALLS)
def test_each_call_has_its_transpose(comm, name):
    assert_as_on_one_device(comm, *CALLS[name])


def accumulated(x):
    total, mask = x * 1, np.ones(3)
    for index in range(3):
        mask[index] = 0  # a later change of a plain array must not reach the gradient
        total += x * mask
    return total


FUNCTIONS = [
    lambda x: -x / (2 + x * x) - (+x) ** 3 + 2**x + abs(x) ** x,
    lambda x: np.sqrt(np.square(x) + 1) * np.log(np.exp(x) + 1) + np.reciprocal(3 + np.cos(x)),
    lambda x: np.tanh(x) + np.expm1(x) * np.log1p(x * x) + np.logaddexp(x, x[0]),
    lambda x: np.maximum(x, x[0] / 2) * np.minimum(0.3, x) + x.clip(-0.5, 0.5),
    lambda x: x @ x.T @ x @ x[0] + x[:, 0] @ x @ x[1] + np.dot(x, x[2]),
    lambda x: x.reshape(2, 3, 3) @ x[:3] + x[0] @ x.reshape(2, 1, 3, 3),
    lambda x: np.einsum("ij, kj, l -> ki", x, x[:2], x[0]),
    lambda x: x.sum(0) * x.mean(1, keepdims=True) + np.max(x) * x.min(axis=-2) + np.mean(x),
    lambda x: np.where(x > 0, x[::-1], 2.0) + x[[0, 0, 1, 5, 5, 5]] + x[x > 1].sum(),
    lambda x: np.concatenate([x, np.ones((1, 3)), np.stack([*x][:2])]),
    lambda x: np.split(x, [1, 4])[1] * np.triu(np.roll(x, 1, axis=0)[:3]).swapaxes(0, 1),
    lambda x: np.take_along_axis(x, x.argsort(axis=1), 1) + np.broadcast_to(x[:, :1], (6, 3)),
    lambda x: np.tile(x, 2).repeat(2, axis=0).transpose(1, 0).astype(float).ravel(),
    lambda x: x * np.floor(x) + x.astype(int) + np.zeros_like(x),
    accumulated,
]


@pytest.mark.parametrize("fn", FUNCTIONS)
def test_numpy_functions(fn):
    fakehccl.run(assert_as_on_one_device, 3, args=(lambda c, x: fn(x), lambda x, r: fn(x[r])))


@pytest.mark.ranks(4)
def test_replicas_axes_and_several_outputs(comm):
    mesh = Mesh((2, 2), ranks=[3, 1, 0, 2], names=("data", "model"))
    a, b = X[0, :5], X[1, :3]
    x, w = Parameter(comm, "x", a), Parameter(comm, "w", b)

    def product(comm, x, w, rows, *, gain):
        y = gain * comm.along("model").all_reduce(x @ w)
        return y[rows], comm.along(("data", "model")).all_reduce((x * x).sum()), y.argmax(axis=1)

    rows, vector = Layout(mesh, ("data", None)), Layout(mesh, ("data",))
    inner = Layout(mesh, ("data", "model")), Layout(mesh, ("model", None)), vector
    mapped = shard_map(product, inner, (rows, Layout(mesh, ()), vector))
    with Tape() as tape:
        y, squares, best = mapped(x, w, np.array([2, 0, 1, 1, 0]), gain=2)
        loss = kernels.sum(kernels.tanh(y) * a) * squares

    def plain(x, w):
        return (np.tanh(2 * x @ w)[[2, 0, 1, 4, 3]] * a).sum() * (x * x).sum()

    np.testing.assert_allclose(loss.to_global(), plain(a, b))
    np.testing.assert_array_equal(best.to_global(), (a @ b).argmax(axis=1))
    check_gradients(plain, [x, w], tape.gradients(loss), rtol=1e-7)


def gradient_of(comm, fn, out=STACKED):
    x, w = Parameter(comm, "x", X), Parameter(comm, "w", X[0])
    with Tape() as tape:
        loss = kernels.sum(
            shard_map(fn, STACKED, out)(x, **{"w": w} if "w" in fn.__code__.co_varnames else {})
        )
    return tape.gradients(loss)[x].to_global()


@pytest.mark.ranks(3)
def test_stop_gradient(comm):
    np.testing.assert_array_equal(gradient_of(comm, lambda c, x: x * stop_gradient(x)), X)


def written_into(comm, x):
    plain = np.zeros(x.shape)
    plain[...] = x
    return plain


def added_into(comm, x):
    plain = np.zeros(x.shape)
    plain += x
    return plain


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (lambda c, x: np.asarray(x), TypeError, "its gradient would be lost.*custom_gradient"),
        (lambda c, x: x * float(x.sum()), TypeError, "cannot become a plain array or number"),
        (written_into, TypeError, "or be written into one"),
        (added_into, TypeError, "or be written into one"),
        (lambda c, x: x.__setitem__(0, 1), TypeError, "cannot be changed in place"),
        (lambda c, x: np.exp(x, out=x), TypeError, "or be written into one"),
        (lambda c, x: np.arctan(x), TypeError, r"no derivative for np\.arctan"),
        (lambda c, x: np.sort(x), TypeError, r"no derivative for np\.sort"),
        (lambda c, x: np.ravel(x.T, order="K"), TypeError, "order='K'.* pass order='C' or 'F'"),
        (lambda c, x: np.reshape(x.T, -1, "A"), TypeError, r"np\.reshape with order='A'"),
        (lambda c, x: x * 1j, TypeError, "cannot differentiate complex"),
        (lambda c, x: x.std(), AttributeError, "'std', since it has no derivative"),
        (lambda c, x: c.iall_reduce(x), AttributeError, "iall_reduce, which has no transpose"),
        (lambda c, x, w: x * w.to_global(), GradientError, "'w'.* not among its arguments"),
        (lambda c, x: x[0], LayoutError, r"returned shape \(6, 3\), which does not fit"),
        (lambda c, x: x[:, c.rank :], LayoutError, r"rank 1 should have \(1, 6, 3\), but it has"),
        (lambda c, x: x.astype("f4") if c.rank else x, TypeError, "another dtype on rank"),
        (lambda c, x: None, TypeError, "must return this rank's shard"),
    ],
)
def test_what_would_lose_a_gradient_is_refused(fn, error, message):
    with pytest.raises(error, match=message):
        fakehccl.run(gradient_of, 3, args=(fn,))


def test_outputs_that_should_be_replicas_are_compared():
    with pytest.raises(MismatchError, match=r"shard_map at .* found that replicas"):
        fakehccl.run(gradient_of, 3, args=(lambda c, x: x.sum(), Layout(Mesh(3), ())))


def test_it_needs_all_ranks():
    with pytest.raises(LayoutError, match="needs a mesh of all 4 ranks"):
        fakehccl.run(gradient_of, 4, args=(lambda c, x: x,))
    with pytest.raises(PlaceholderError, match="needs data from other ranks"):
        fakehccl.dry_run(gradient_of, 3, args=(lambda c, x: x,))
