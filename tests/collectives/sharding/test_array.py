"""ShardedArray and a mesh's groups, on both backends."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import fakehccl
from collectives import DeadlockError, MismatchError, Placeholder, PlaceholderError, Trace
from collectives.sharding import Layout, LayoutError, Mesh, Parameter, ShardedArray

WHOLE = np.arange(50.0).reshape(5, 10)
SQUARE = Mesh((2, 2), names=("x", "y"))
ROWS = Layout(Mesh(2), (0, None))


@pytest.mark.ranks(1, 3, 4)
def test_no_padding_leaks_from_uneven_shards(comm):
    x = ShardedArray.from_global(comm, WHOLE, Layout(Mesh(comm.size), (0, None)))
    np.testing.assert_array_equal(x.to_global(), WHOLE, strict=True)
    assert (x.shape, x.ndim, x.dtype, x.comm) == ((5, 10), 2, np.float64, comm)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "layout",
    [
        Layout(SQUARE, (None, None)),
        Layout(SQUARE, ("y", "x")),
        Layout(SQUARE, ("y", None), partial="x"),
        Layout(Mesh(2, ranks=[3, 0]), (None, 0), splits={1: (1, 9)}),
    ],
    ids=["replicated", "tiles", "partial", "elsewhere"],
)
def test_the_roots_copy_is_the_one_sent(comm, layout):
    for template in (np.zeros((5, 10)), Placeholder((5, 10), "float64")):
        given = np.asfortranarray(WHOLE) if comm.rank == 2 else template
        x = ShardedArray.from_global(comm, given, layout, root=2)
        np.testing.assert_array_equal(x.to_global(), WHOLE)
        assert x.local is None or x.local.flags.c_contiguous


@pytest.mark.ranks(4)
def test_a_scalar_given_a_pending_sum_counts_once(comm):
    pending = Layout(SQUARE, [], partial=("x", "y"))
    total = ShardedArray.from_local(comm, comm.rank + 1.0, (), pending)
    total.local += ShardedArray.from_global(comm, 100.0, pending).local
    assert total.to_global() == 110
    assert np.signbit(ShardedArray.from_global(comm, -0.0, pending).to_global())


@pytest.mark.ranks(2)
def test_shards_are_private_and_in_c_order(comm):
    given = np.asfortranarray(WHOLE)
    given.flags.writeable = False
    local = given[ROWS.box((5, 10), comm.rank)]
    assigned = ShardedArray.from_global(comm, np.zeros((5, 10)), ROWS)
    assigned.local = local
    made = (
        ShardedArray.from_global(comm, given, ROWS),
        ShardedArray.from_local(comm, local, (5, 10), ROWS),
    )
    for x in (*made, assigned):
        assert x.local.flags.c_contiguous
        x.local *= 2
        np.testing.assert_array_equal(x.to_global(), 2 * WHOLE)
    np.testing.assert_array_equal(given, WHOLE)


def test_making_an_array_makes_no_call():
    def program(comm):
        x = ShardedArray.from_global(comm, WHOLE, ROWS)
        return ShardedArray.from_local(comm, x.local, x.shape, ROWS, dtype=x.dtype).local

    trace = Trace()
    first, second, outside = fakehccl.run(program, 3, trace=trace)
    np.testing.assert_array_equal(np.vstack([first, second]), WHOLE)
    assert outside is None
    assert not any(trace.calls(rank) for rank in range(3))


@pytest.mark.ranks(4)
def test_to_global_names_the_ranks_whose_replicas_differ(comm):
    x = ShardedArray.from_global(comm, WHOLE, Layout(Mesh(4), (None, None)))
    if comm.rank == 0:
        x.local[3, 4] = -1
    with pytest.raises(
        MismatchError, match=r"at \(3, 4\): -1.0 on rank 0, but 34.0 on ranks 1-3"
    ) as e:
        x.to_global()
    assert f"test_array.py:{e.tb.tb_lineno} found that" in str(e.value)
    assert x.to_global(check=False)[3, 4] == (-1 if comm.rank == 0 else 34)


@pytest.mark.ranks(4)
def test_a_difference_is_given_by_global_index(comm):
    x = ShardedArray.from_global(comm, WHOLE, Layout(SQUARE, (None, "y")))
    if comm.rank == 3:
        x.local[1, 2] = np.nan
    message = (
        r"replicas of \[0:5, 5:10\] differ.*\n  at \(1, 7\): nan on rank 3, but 17.0 on rank 1"
    )
    with pytest.raises(MismatchError, match=message):
        x.to_global()


def test_comparing_replicas_is_no_traffic_of_the_programs():
    trace, copies = Trace(), Layout(Mesh(3), (None, None))
    fakehccl.run(lambda c: ShardedArray.from_global(c, WHOLE, copies).to_global(), 3, trace=trace)
    assert not any(trace.calls(rank) for rank in range(3))


def test_gathering_on_one_rank_alone_is_a_deadlock_that_names_to_global():
    def program(comm):
        x = ShardedArray.from_global(comm, WHOLE, Layout(SQUARE, ("x", None)))
        return x.to_global() if comm.rank == 0 else None

    with pytest.raises(DeadlockError, match=r"rank 0 +to_global\(\).*test_array.py"):
        fakehccl.run(program, 4)


def test_the_message_stays_short_when_every_replica_differs():
    def program(comm):
        layout = Layout(Mesh((2, 16)), [0])
        ShardedArray.from_local(comm, [comm.rank], (2,), layout).to_global()

    with pytest.raises(MismatchError, match=r"other values on ranks 9-15\n.*among ranks 16-31"):
        fakehccl.run(program, 32)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", ["float16", bfloat16, "float64", "complex64"])
def test_replicas_may_differ_in_the_sign_of_zero_or_nan(comm, dtype):
    values = np.array([0.0, np.nan]).astype(dtype)
    x = ShardedArray.from_global(comm, -values if comm.rank else values, Layout(Mesh(2), [None]))
    np.testing.assert_array_equal(x.to_global().astype(complex), values.astype(complex))


@pytest.mark.ranks(4)
def test_a_mesh_gives_the_group_along_its_axes(comm):
    mesh = Mesh((2, 2), ranks=[3, 1, 0, 2], names=("x", "y"))
    expected = {"x": [[3, 0], [1, 2]], 1: [[3, 1], [0, 2]], ("y", 0): [[3, 0, 1, 2]]}
    for axis, groups in expected.items():
        with mesh.group(comm, axis) as group:
            members = group.all_gather(comm.rank).tolist()
        assert members in groups
        assert comm.rank in members
    assert (Mesh(2).group(comm, 0) is None) == (comm.rank >= 2)
    with pytest.raises(LayoutError, match="uses rank 7, but the communicator has only 4"):
        Mesh(8).group(comm, 0)


def test_neighbors_end_at_the_edge_or_wrap():
    mesh = Mesh((2, 3), ranks=[5, 4, 3, 9, 8, 7], names=("x", "y"))
    assert [mesh.neighbor(4, "y", step) for step in (-2, -1, 0, 1, 2)] == [None, 5, 4, 3, None]
    assert [mesh.neighbor(8, 1, step, wrap=True) for step in (-2, 2, 3)] == [7, 9, 8]
    assert [mesh.neighbor(rank, "x") for rank in (3, 7, 0)] == [7, None, None]


def assign(x, value):
    x.local = value


@pytest.mark.parametrize(
    ("rank", "misuse", "error", "message"),
    [
        (0, lambda c: ShardedArray(c, WHOLE), TypeError, "with from_global, from_local or"),
        (0, lambda c: ShardedArray.from_global(WHOLE, c, ROWS), TypeError, "Communicator"),
        (0, lambda c: ShardedArray.from_global(c, WHOLE, (0, None)), TypeError, "must be a Layout"),
        (0, lambda c: ShardedArray.from_global(c, None, ROWS, root=1), TypeError, "Placeholder"),
        (0, lambda c: ShardedArray.from_global(c, WHOLE, ROWS, root=3), ValueError, "0 to 2"),
        (0, lambda c: ShardedArray.from_global(c, np.ma.array(WHOLE), ROWS), TypeError, "mask"),
        (0, lambda c: ShardedArray.from_global(c, WHOLE[0], ROWS), LayoutError, "has 1 dims"),
        (
            0,
            lambda c: ShardedArray.from_global(c, WHOLE, Layout(SQUARE, (0, 1))),
            LayoutError,
            "uses rank 3, but the communicator has only 3 ranks",
        ),
        (
            1,
            lambda c: ShardedArray.from_local(c, WHOLE[:3], (5, 10), ROWS),
            LayoutError,
            r"rank 1 holds \[3:5, 0:10\] .* of shape \(2, 10\), not of shape \(3, 10\)",
        ),
        (1, lambda c: ShardedArray.from_local(c, None, (5, 10), ROWS), LayoutError, "not None"),
        (2, lambda c: ShardedArray.from_local(c, None, (5, 10), ROWS), TypeError, "needs dtype="),
        (2, lambda c: ShardedArray.from_local(c, WHOLE, (5, 10), ROWS), LayoutError, "be None"),
        (
            0,
            lambda c: assign(ShardedArray.from_global(c, WHOLE, ROWS), np.ones((3, 10), "f4")),
            TypeError,
            "array is float64, but local is float32",
        ),
        (0, lambda c: np.sum(ShardedArray.from_global(c, WHOLE, ROWS)), TypeError, "to_global"),
    ],
)
def test_misuse_is_explained(rank, misuse, error, message):
    with pytest.raises(error, match=message):
        fakehccl.dry_run(misuse, 3, rank)


def test_replicas_of_longdouble_agree_whatever_their_padding_holds():
    def program(comm):
        local = np.arange(4, dtype=np.longdouble)
        if np.finfo(np.longdouble).nmant == 63:  # x86 leaves 6 of its 16 bytes unused
            local.view(np.uint8).reshape(4, -1)[:, 10:] = comm.rank + 1
        np.full(4 * local.itemsize, comm.rank + 1, np.uint8)  # and so does memory that is reused
        layout = Layout(Mesh(2), [None])
        return ShardedArray.from_local(comm, local, (4,), layout).to_global().tolist()

    assert fakehccl.run(program, 2) == [[0, 1, 2, 3]] * 2


@pytest.mark.ranks(2)
def test_truth_is_numpys_where_this_rank_knows_the_value(comm):
    for whole in map(np.array, (0.0, -0.0, 2.0, np.nan, [0], [[3]])):
        x = ShardedArray.from_global(comm, whole, Layout(Mesh(2), [None] * whole.ndim))
        assert bool(x) is bool(Parameter(comm, "p", whole)) is bool(whole)
    assert not Parameter(comm, "p", init="zeros", shape=(1,))
    assert Parameter(comm, "p", init="ones", shape=())


@pytest.mark.ranks(2)
def test_truth_is_refused_elsewhere(comm):
    many = ShardedArray.from_global(comm, np.ones((2, 1)), ROWS)  # one element on each rank
    for x in (many, Parameter(comm, "p", init="ones", shape=(2,))):
        with pytest.raises(ValueError, match=r"ambiguous, as it has 2 elements.*is not None"):
            bool(x)
    terms = ShardedArray.from_local(comm, 1 - 2 * comm.rank, (), Layout(Mesh(2), (), partial=0))
    with pytest.raises(ValueError, match=r"pending sum.*x\.to_global\(\)"):
        bool(terms)
    for layout in (Layout(Mesh(2), (0,)), Layout(Mesh(1), (None,))):
        x = ShardedArray.from_global(comm, [0], layout)
        if comm.rank == 0:
            assert not x
        else:
            with pytest.raises(ValueError, match="no element on rank 1"):
                bool(x)


def test_a_dry_run_invents_no_truth():
    def program(comm):
        terms = ShardedArray.from_local(comm, 1.0, (), Layout(Mesh(2), (), partial=0))
        return bool(terms.redistribute(Layout(Mesh(2), ())))

    with pytest.raises(PlaceholderError, match="has no values"):
        fakehccl.dry_run(program, size=2, rank=0)


@pytest.mark.ranks(1)
def test_a_comparison_with_a_number_is_refused(comm):
    x = ShardedArray.from_global(comm, 0.0, Layout(Mesh(1), ()))
    for compare in (lambda: x == 0, lambda: x != 0.0, lambda: x == np.float32(0), lambda: x > 0):
        with pytest.raises(TypeError, match=r"compared with a number|'>' not supported"):
            compare()
    assert [None, x + 0, x].index(x) == {x: 2}[x]
