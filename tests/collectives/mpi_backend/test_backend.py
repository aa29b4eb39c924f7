"""What only the MPI backend has: its options, its limits, and living beside mpi4py."""

import contextlib
import gc
import itertools
import time
import tracemalloc
from unittest import mock

import numpy as np
import pytest

import collectives
import fakehccl
from collectives.mpi import from_mpi4py, to_mpi4py
from collectives.mpi.world import world_on
from tests.support.mpi import on_mpi

pytestmark = pytest.mark.launches_mpi


def beside_mpi4py(comm):
    from mpi4py import MPI

    raw = MPI.COMM_WORLD.Split(comm.rank % 2, -comm.rank)
    with from_mpi4py(raw) as adopted:
        # A wildcard receive on the user's communicator must not see our messages.
        wildcard = raw.irecv()
        got = adopted.sendrecv(comm.rank, 1 - adopted.rank, 1 - adopted.rank)
        raw.send("raw", 1 - raw.rank)
        assert (adopted.rank, wildcard.wait(), got) == (raw.rank, "raw", comm.rank ^ 2)
        assert adopted.world_ranks == (comm.rank % 2 + 2, comm.rank % 2)
        assert to_mpi4py(adopted) == raw
    with comm.group([3, 1, 0, 2]) as group:
        lent = to_mpi4py(group)
    assert lent.allgather(comm.rank) == [3, 1, 0, 2]
    assert from_mpi4py(MPI.COMM_WORLD).all_reduce(1) == to_mpi4py(comm).allreduce(1) == 4
    with pytest.raises(ValueError, match="COMM_NULL"):
        from_mpi4py(MPI.Intracomm(MPI.COMM_NULL))
    with pytest.raises(TypeError, match="is not an mpi4py Intracomm"):
        from_mpi4py(comm)
    comm.close()
    return MPI.Is_finalized()


def test_adopting_bit_by_bit():
    assert on_mpi(beside_mpi4py, 4) == [False] * 4


def make_many_communicators(comm):
    from mpi4py import MPI

    # More of each than MPICH has contexts for, whether closed or only dropped.
    total = sum(int(comm.group([0, 1]).all_reduce(1)) for _ in range(1100))
    for _ in range(1100):
        with from_mpi4py(MPI.COMM_SELF) as alone:
            total += int(alone.all_reduce(1))
    return total


def test_communicators_are_given_back_to_mpi():
    assert on_mpi(make_many_communicators, 2) == [3300, 3300]


def keep_many_groups_open(comm):
    groups = [comm.group([1, 0]) for _ in range(1100)]
    early = comm.rank == 0 and to_mpi4py(groups[0]).size  # it waits for nobody
    late = to_mpi4py(groups[-1]).allgather(comm.rank)
    return sum(int(group.all_reduce(1)) for group in groups), early, late


def test_1100_groups_may_be_open_at_once():
    assert on_mpi(keep_many_groups_open, 2) == [(2200, 2, [1, 0]), (2200, False, [1, 0])]


def outcome(program):
    from mpi4py import MPI

    try:
        with world_on(MPI.COMM_WORLD) as comm:
            return program(comm)
    except collectives.CollectiveError as error:
        return f"{type(error).__name__}: {error}"


def slow_rank(comm, timeout, **options):
    handle = collectives.init(timeout=timeout, **options)
    time.sleep(2.0 * comm.rank)
    return int(handle.iall_reduce(np.ones(10**5)).wait()[0])


def refused_unchecked(comm):
    handle = collectives.init(check=False)
    with contextlib.suppress(ValueError):
        handle.all_reduce(1, "sum" if comm.rank else "mean")
    return int(handle.all_reduce(100))


def first_rank_is_always_last(comm):
    with mock.patch("collectives.mpi.monitor.watchdog._SECONDS_BEFORE_REPORTING", 0.001):
        for _ in range(40):
            time.sleep(0.02 * (comm.rank == 0))
            comm.barrier()
    return len(comm._dispatcher.backend._job.mailbox._leaving)


def polling_between_calls(comm):
    handle = collectives.init(timeout=1)
    stop = handle.irecv(1 - comm.rank, like=0)
    for _ in range(60):
        stop.done()
        stop.done()
        time.sleep(0.04)
        comm.barrier()
    comm.send(7, 1 - comm.rank)
    return int(stop.wait())


def polling_a_half_finished_call(comm):
    if comm.rank:
        return comm.recv(0, like=0)
    work = collectives.init(timeout=0.2).isendrecv(0, 1, 1)
    for _ in range(3000):
        if work.done():
            return work.wait()
        time.sleep(0.001)
    return "it never timed out"


def receive_cycle(comm):
    handle = collectives.init(timeout=5)
    handle.barrier()
    handle.recv(1 - comm.rank, like=0)


@mock.patch("collectives.mpi.backend._MOST_ROUTES", 1)  # bounded, but slow to fill
def growth_over_repeated_calls(comm):
    used = []
    tracemalloc.start()
    try:
        for _ in range(2):
            for _ in range(300):
                comm.iall_reduce(np.ones(4)).wait()
                comm.sendrecv(1, 1 - comm.rank, 1 - comm.rank)
                comm.group([1, 0])
                comm.split(0)
            comm.barrier()
            gc.collect()
            used.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    return used[1] - used[0]


def interrupted_first_call(comm):
    from collectives.mpi.headers import Headers

    handle, row = collectives.init(check=False), Headers._row

    def own_row_only(headers, rank):  # the peer's is wanted after the sends have been made
        if rank != comm.rank:
            raise KeyboardInterrupt
        return row(headers, rank)

    with mock.patch.object(Headers, "_row", own_row_only), pytest.raises(KeyboardInterrupt):
        handle.all_reduce(1)
    return int(handle.all_reduce(comm.rank + 1))


def count_preparations(comm, step):
    """How often a collective's header is worked out over five calls of `step`."""
    headers = comm._dispatcher.backend.channel.headers
    with mock.patch.object(headers, "prepare", wraps=headers.prepare) as prepare:
        for _ in range(5):
            step(comm)
    return prepare.call_count


def barrier_among_many_messages(comm):
    comm.barrier()
    for tag in range(300):
        comm.sendrecv(0, comm.rank, comm.rank, tag=tag)


def run_scenarios(comm):
    scenarios = {
        "slow": lambda c: slow_rank(c, 600),
        "timeout": lambda c: slow_rank(c, 0.2),
        "unchecked timeout": lambda c: slow_rank(c, 0.2, check=False),
        "ordered": lambda c: collectives.init(ordered=bool(c.rank)).all_reduce(1.0),
        "refused": refused_unchecked,
        "polling between calls": polling_between_calls,
        "polling half": polling_a_half_finished_call,
        "unread notes": first_rank_is_always_last,
        "cycle": receive_cycle,
        "interrupted": interrupted_first_call,
        "new handles": lambda c: count_preparations(c, lambda _: collectives.init().barrier()),
        "many messages": lambda c: count_preparations(c, barrier_among_many_messages),
    }
    return {name: outcome(program) for name, program in scenarios.items()}


@pytest.fixture(scope="module")
def outcomes():
    return on_mpi(run_scenarios, 2)


def test_a_slow_rank_is_no_deadlock(outcomes):
    assert [rank["slow"] for rank in outcomes] == [2, 2]


@pytest.mark.parametrize("scenario", ["timeout", "unchecked timeout"])
def test_the_timeout_names_the_rank_that_is_busy(outcomes, scenario):
    text = outcomes[0][scenario]
    assert text.startswith("DeadlockError: rank 0 has waited for rank 1 past the timeout of 0.2 s")
    assert "handle.iall_reduce" in text
    assert "rank 1  outside any call" in text


def test_a_deadlock_is_named_before_a_timeout_of_5_s_can_pass(outcomes):
    headline = "DeadlockError: ranks 0 and 1 wait for each other"
    assert all(rank["cycle"].startswith(headline) for rank in outcomes)


def test_memory_does_not_grow_with_calls():
    assert max(on_mpi(growth_over_repeated_calls, 2)) < 10_000


def test_notes_do_not_pile_up_for_a_first_rank_that_never_waits(outcomes):
    assert outcomes[1]["unread notes"] <= 2


def test_a_rank_that_polls_between_its_calls_is_not_waiting(outcomes):
    assert [rank["polling between calls"] for rank in outcomes] == [7, 7]


def test_polling_times_out_though_half_of_the_call_is_done(outcomes):
    assert "past the timeout of 0.2 s" in outcomes[0]["polling half"]


def test_a_first_call_that_is_interrupted_before_it_starts_can_be_made_again(outcomes):
    assert [rank["interrupted"] for rank in outcomes] == [3, 3]


@pytest.mark.parametrize("scenario", ["new handles", "many messages"])
def test_a_repeated_collective_is_prepared_once(outcomes, scenario):
    assert [rank[scenario] for rank in outcomes] == [1, 1]


def test_ranks_must_agree_on_ordered(outcomes):
    assert all("differs in ordered=" in rank["ordered"] for rank in outcomes)


def test_a_refused_call_takes_its_turn_without_checks_too(outcomes):
    assert all("was refused on rank 0" in rank["refused"] for rank in outcomes)


def move_more_than_2_to_the_31(comm):
    length, pattern = 2**31 + 251, np.arange(251, dtype=np.int8)
    buffer = np.zeros(length, np.int8)
    whole_rows = buffer[: length - length % 251].reshape(-1, 251)

    def holds(factor):
        rows = np.array_split(whole_rows, 512)
        return buffer[-1] == factor and all((part == pattern * factor).all() for part in rows)

    if comm.rank == 0:
        whole_rows[...], buffer[-1] = pattern, 1
        comm.send(buffer, 1)
    else:
        comm.recv(0, out=buffer)
    verdicts = [holds(1)]
    comm.all_reduce(buffer, out=buffer)
    if comm.rank == 0:
        buffer[...] = 0
    comm.broadcast(buffer, 1, out=buffer)
    return [*verdicts, holds(2)]


def test_a_message_of_more_than_2_to_the_31_elements_arrives_whole():
    assert on_mpi(move_more_than_2_to_the_31, 2) == [[True, True]] * 2
    assert fakehccl.run(move_more_than_2_to_the_31, 2) == [[True, True]] * 2


def longdouble_bytes(comm):
    found = []
    for dtype, length in itertools.product([np.longdouble, np.clongdouble], [2, 40_000]):
        x = np.full(length, comm.rank + 1, dtype)
        x.view(np.uint8).reshape(-1, 16)[:, 10:] = 0xA0 + comm.rank
        results = [
            comm.all_reduce(x),
            comm.all_reduce(x, "avg", out=x.copy()),
            comm.ireduce_scatter(x).wait(),
            comm.all_gather(x),
            comm.sendrecv(x, 1 - comm.rank, 1 - comm.rank),
        ]
        found += [(r[0].real, r.view(np.uint8).reshape(-1, 16)[:, 10:].any()) for r in results]
    return found


def test_results_of_longdouble_carry_no_stray_bytes():
    has_padding = np.finfo(np.longdouble).nmant == 63  # elsewhere those bytes are the value's
    for by_rank in (on_mpi(longdouble_bytes, 2), fakehccl.run(longdouble_bytes, 2)):
        for rank, found in enumerate(by_rank if has_padding else ()):
            assert found == [(value, False) for value in (3, 1.5, 3, 1, 2 - rank)] * 4


@mock.patch("collectives.mpi.headers._MOST_RANKS_SENT_TO_DIRECTLY", 2)
def small_calls_as_on_many_ranks(comm):
    x = np.arange(3) + 10 * comm.rank
    with comm.group(range(3)) as group:
        results = [call(x).tolist() for call in (group.all_reduce, group.all_to_all, group.scatter)]
        with pytest.raises(collectives.MismatchError, match=r"call 4 .* differs in op"):
            group.all_reduce(x, "max" if comm.rank else "min")
    return results


def test_large_groups_compare_calls_and_carry_small_data_too():
    assert on_mpi(small_calls_as_on_many_ranks, 3) == [
        [[30, 33, 36], [rank, 10 + rank, 20 + rank], [rank]] for rank in range(3)
    ]
