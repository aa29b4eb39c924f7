"""A user's tests on fewer ranks than there are MPI processes. test_comm_world.py runs them."""

import pytest
from mpi4py import MPI
from mpi4py.util import pkl5

import fakehccl
from collectives.mpi import from_mpi4py

KEPT = (MPI.COMM_WORLD,)
ALLGATHER = MPI.COMM_WORLD.allgather
COPY = pkl5.Intracomm(MPI.COMM_WORLD)


@pytest.mark.ranks(1, 2, 3)
def test_collectives(comm):
    world, ranks = MPI.COMM_WORLD, list(range(comm.size))
    assert world.size == world.Get_size() == world.group.size == world.allreduce(1) == comm.size
    assert KEPT[0].allgather(world.rank) == ALLGATHER(comm.rank) == ranks
    assert COPY.allgather(comm.rank) == ranks
    assert world.bcast(world) == world
    twin = world.Dup()
    assert twin.allreduce(1) == comm.size
    assert twin.Compare(world) == MPI.CONGRUENT
    twin.Free()
    assert from_mpi4py(world).all_reduce(1) == comm.size
    assert world.Get_attr(MPI.TAG_UB) >= 32767


@pytest.fixture
def posted():
    world = MPI.COMM_WORLD
    assert world.allreduce(1) == 3
    return world.irecv(source=0) if world.rank == 1 else None


@pytest.mark.ranks(2)
def test_message_to_a_fixtures_receive(comm, posted):
    if comm.rank == 0:
        MPI.COMM_WORLD.ssend("hello", dest=1)
    else:
        assert posted.wait() == "hello"


@pytest.mark.ranks(2)
def test_an_idle_process_is_no_peer():
    world = MPI.COMM_WORLD
    for call in (lambda: world.send("stray", 2), lambda: COPY.recv(source=2)):
        with pytest.raises(MPI.Exception) as raised:
            call()
        assert raised.value.Get_error_class() == MPI.ERR_RANK


@pytest.mark.ranks(2)
def test_window_and_file(comm, tmp_path):
    window = MPI.Win.Allocate(8, comm=MPI.COMM_WORLD)
    file = MPI.File.Open(MPI.COMM_WORLD, str(tmp_path / "out"), MPI.MODE_CREATE | MPI.MODE_WRONLY)
    assert window.group_size == file.group_size == 2
    window.Free()
    file.Close()


@pytest.mark.ranks(1)
def test_emulated_ranks_inside():
    assert fakehccl.run(lambda _: KEPT[0].allreduce(1), 2, engine="thread") == [2, 2]
    assert KEPT[0].allreduce(1) == 1


@pytest.mark.ranks(2)
def test_fails():
    assert MPI.COMM_WORLD.allreduce(1) == 3


@pytest.mark.mpi
def test_whole_again():
    assert ALLGATHER(MPI.COMM_WORLD.size) == COPY.allgather(3) == [3, 3, 3]
    assert from_mpi4py(MPI.COMM_WORLD).all_reduce(1) == 3
