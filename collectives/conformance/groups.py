"""Communicators made from others."""

from collectives.communicator import Communicator
from collectives.conformance.samples import expect, expect_equal


def _expect_members(group: Communicator | None, comm: Communicator, members: list[int]) -> None:
    if group is None:
        raise AssertionError(f"no communicator was made of ranks {members}")
    world_ranks = tuple(comm.world_ranks[rank] for rank in members)
    expect_equal(group.world_ranks, world_ranks, "world_ranks")
    expect_equal((group.rank, group.size), (members.index(comm.rank), len(members)), "rank, size")
    expect(group.all_gather(comm.rank), members, f"all_gather in the group of {members}")


def check_split_orders_by_key_then_rank(comm: Communicator) -> None:
    same_color = list(range(comm.rank % 2, comm.size, 2))
    _expect_members(comm.split(comm.rank % 2), comm, same_color)
    _expect_members(comm.split(comm.rank % 2, key=-comm.rank), comm, same_color[::-1])


def check_split_leaves_out_none(comm: Communicator) -> None:
    group = comm.split(-5 if comm.rank else None)
    if comm.rank:
        _expect_members(group, comm, list(range(1, comm.size)))
    else:
        expect_equal(group, None, "split(None)")


def check_ranks_make_only_their_own_group(comm: Communicator) -> None:
    members = sorted({comm.rank, comm.size - 1 - comm.rank})  # of 4: [0, 3] and [1, 2]
    with comm.group(members) as group:
        _expect_members(group, comm, members)


def check_a_group_of_one(comm: Communicator) -> None:
    with comm.group([comm.rank]) as alone:
        _expect_members(alone, comm, [comm.rank])
        expect(alone.all_reduce(0.1 + comm.rank, "avg"), 0.1 + comm.rank, "a lone all_reduce")
        expect(alone.sendrecv(comm.rank, 0, 0), comm.rank, "sendrecv with oneself")


def check_groups_nest_and_keep_their_order(comm: Communicator) -> None:
    backwards = list(range(comm.size))[::-1]
    with comm.group(backwards) as outer:
        _expect_members(outer, comm, backwards)
        expect(outer.broadcast(comm.rank, root=0), comm.size - 1, "broadcast from the group's 0")
        if outer.rank < 2:
            _expect_members(outer.group(range(min(2, comm.size))), comm, backwards[:2])


def check_equal_groups_are_distinct(comm: Communicator) -> None:
    with comm.group(range(comm.size)) as first, comm.group(range(comm.size)) as second:
        calls = [(first, 1), (second, 100)][:: 1 if comm.rank % 2 else -1]
        works = [(group.iall_reduce(term), term) for group, term in calls]
        for work, term in works:
            expect(work.wait(), term * comm.size, "iall_reduce on one of two equal groups")


def check_a_started_call_outlives_close(comm: Communicator) -> None:
    with comm.group(range(comm.size)) as group:
        work = group.iall_reduce(comm.rank)
    expect(work.wait(), sum(range(comm.size)), "iall_reduce on a group since closed")
