"""mpi4py programs under `fakehccl run`, and beside the real mpi4py in one process."""

import json
import sys
import textwrap

import pytest

from tests.support.launcher import answers, has_row, run, write
from tests.support.mpi import run_to_end

pytestmark = pytest.mark.starts_processes

PRELUDE = (
    "import json, numpy as np; from mpi4py import MPI; comm = MPI.COMM_WORLD; rank = comm.rank"
)


def launch(folder, source, *flags, n=3):
    write(folder, source, prelude=PRELUDE)
    return run(folder, "-n", n, *flags, "job.py")


TOUR = """
    import collectives
    from collectives.mpi import from_mpi4py, to_mpi4py
    from mpi4py.futures import MPICommExecutor
    from mpi4py.util import dtlib, pkl5

    found = []
    grid = comm.Create_cart(MPI.Compute_dims(4, 2), periods=[True, False])
    found += [grid.coords, grid.neighbor_allgather(rank), [max(p, -1) for p in grid.Shift(1, 1)]]
    a, b = np.arange(24.0).reshape(4, 6) + rank, np.zeros((4, 6))
    column = MPI.DOUBLE.Create_vector(4, 1, 6).Commit()
    corner = MPI.DOUBLE.Create_subarray([4, 6], [2, 2], [1, 3]).Commit()
    comm.Sendrecv([a[0, 1:], 1, column], (rank + 1) % 4, 0, [b, 1, corner], (rank - 1) % 4)
    cyclic = [MPI.DISTRIBUTE_CYCLIC, MPI.DISTRIBUTE_BLOCK], [1, MPI.DISTRIBUTE_DFLT_DARG]
    dealt = MPI.DOUBLE.Create_darray(4, rank, [4, 6], *cyclic, [2, 2]).Commit()
    MPI.COMM_SELF.Sendrecv([a, 1, dealt], 0, 0, b[3], 0)
    found += [b.tolist()]
    found += [[(t.size, t.Get_extent(), t.Get_true_extent()) for t in (column, corner, dealt)]]
    rows = np.array([(rank, rank / 2)], np.dtype("i2,f8", align=True))
    row, table = dtlib.from_numpy_dtype(rows.dtype).Commit(), np.zeros(4, rows.dtype)
    comm.Allgather([rows, row], [table, row])
    pair = np.array([(rank % 2, rank)], np.dtype("f8,i4", align=True))
    comm.Allreduce(MPI.IN_PLACE, [pair, MPI.DOUBLE_INT], MPI.MAXLOC)
    found += [table.tolist(), pair.tolist(), pkl5.Intracomm(comm).bcast(a, 2).sum()]
    half = comm.Split(rank % 2, -rank)
    bridge = half.Create_intercomm(0, comm, 3 - rank % 2)
    found += [bridge.allgather(rank), bridge.Merge(rank % 2).allgather(rank), comm.exscan([rank])]
    with from_mpi4py(half) as ours:
        found += [int(ours.all_reduce(rank)), to_mpi4py(ours).allgather(rank)]
    handles = [from_mpi4py(comm), collectives.init()]  # one world, so their calls match
    works = [each.iall_reduce(10**n) for n, each in enumerate(handles[:: 1 if rank else -1])]
    found += [[int(work.wait()) for work in works]]
    with MPICommExecutor() as pool:
        found += [pool and list(pool.map(pow, range(9), [2] * 9))]
    print(json.dumps(found))
"""


@pytest.mark.launches_mpi
def test_a_tour_of_mpi4py_gives_what_it_gives_on_mpi(tmp_path):
    emulated = answers(launch(tmp_path, TOUR, n=4))
    assert emulated[0][-2] == [4, 40]
    assert emulated[0][-1] == [n * n for n in range(9)]
    assert emulated == answers(launch(tmp_path, TOUR, "--backend", "mpi", n=4))


def test_a_program_that_needs_buffering_fails_until_that_is_allowed(tmp_path):
    source = "comm.send(rank, 1 - rank)\nprint(comm.recv())"
    done = launch(tmp_path, source, n=2)
    assert done.returncode == 1
    assert "ranks 0 and 1 wait for each other" in done.stderr
    assert "send(object, dest=0, tag=0)  job.py:2" in done.stderr
    assert "--waive buffering" in done.stderr
    assert answers(launch(tmp_path, source, "--waive", "buffering", n=2)) == [1, 0]


def test_a_search_shows_the_failed_run_and_its_token_replays_it(tmp_path):
    source = """
        if rank:
            comm.send(rank, 0)
        else:
            print(order := [comm.recv(), comm.recv()])
            assert order == [1, 2]
    """
    once = launch(tmp_path, source)
    assert once.returncode == 0
    assert "may differ on MPI; --explore" in once.stderr
    done = launch(tmp_path, source, "--explore")
    assert (done.returncode, done.stdout) == (1, "[rank 0] [1, 2]\n[rank 0] [2, 1]\n")
    assert has_row(done.stderr, "rank 0", "took rank 2, not rank 1", "job.py:5")
    again = launch(tmp_path, source, "--replay", done.stderr.split()[-1])
    assert (again.returncode, again.stdout) == (1, "[rank 0] [2, 1]\n")


def test_a_search_waits_for_a_sender_that_is_asleep(tmp_path):
    source = "import time; time.sleep(0.3 * (rank == 2))\n"
    source += "comm.send(0, 0) if rank else (comm.recv(), comm.recv())"
    assert "all 4 explored" in launch(tmp_path, source, "--explore").stderr


def test_a_small_send_at_exit_to_a_rank_that_has_left_is_a_warning(tmp_path):
    source = "import atexit\nif rank == 0: atexit.register(lambda: comm.send(bytes({}), 1))"
    done = launch(tmp_path, source.format(10))
    assert done.returncode == 0
    assert "an atexit handler sent to rank 1, which had left" in done.stderr
    assert "DeadlockError" in launch(tmp_path, source.format(100_000)).stderr


def test_abort_ends_the_job_with_its_code_even_if_caught(tmp_path):
    done = launch(
        tmp_path, "try: rank == 1 and comm.Abort(7)\nexcept BaseException: pass\ncomm.recv()"
    )
    assert done.returncode == 7
    assert "rank 1 called Abort(7) at job.py:2" in done.stderr


def test_what_is_not_served_is_refused_by_name(tmp_path):
    source = """
        for attempt in ["MPI.Win.Create(None)", "MPI.File.Open(comm, 'x')", "comm.Spawn('x')",
                        "comm.py2f()", "comm.handle", "MPI._addressof(comm)"]:
            try: eval(attempt)
            except NotImplementedError as error: print(error)
    """
    lines = launch(tmp_path, source, n=1).stdout.splitlines()
    names = ["Win.Create", "File.Open", "Spawn", "py2f", "handle", "_addressof"]
    assert all(f"{name} needs" in line for name, line in zip(names, lines, strict=True))


def test_a_trace_has_the_calls_and_their_bytes(tmp_path):
    source = """
        comm.Allgather(np.zeros(2), np.zeros(6))
        if rank < 2: comm.Recv(np.zeros(9)) if rank else comm.Send(np.zeros(5), 1, 7)
        comm.Iallreduce(MPI.IN_PLACE, np.zeros(3)).Wait(), comm.Dup().bcast(1), comm.barrier()
    """
    assert launch(tmp_path, source, "--trace", "t.json").returncode == 0
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    calls = {e["args"]["kind"]: e["args"] for e in events if e.get("cat") == "call"}
    assert calls["all_gather"]["received_bytes"] == 32
    assert [calls["recv"][key] for key in ("src", "tag", "received_bytes")] == [0, 7, 40]
    assert calls["send"]["call"] == "Send(5 MPI_DOUBLE, dest=1, tag=7)"
    summary = run_to_end([sys.executable, "-m", "fakehccl", "trace", "t.json"], cwd=tmp_path)
    assert "job.py:3" in summary.stdout


def test_mpi_calls_order_the_use_of_files(tmp_path):
    source = "if rank == 0: np.save('w.npy', [1])\n{}\nif rank == 1: np.load('w.npy')"
    calls = "comm.bcast(1)", "comm.Barrier()", "comm.recv(source=0) if rank else comm.send(1, 1)"
    for call in calls:
        assert launch(tmp_path, source.format(call), n=2).returncode == 0
    assert "RaceError" in launch(tmp_path, source.format("comm.bcast(1, root=1)"), n=2).stderr


@pytest.mark.launches_mpi
def test_a_script_without_ranks_is_told_that_its_world_has_one(tmp_path):
    write(tmp_path, "", prelude="from mpi4py import MPI")
    assert "a world of one rank; give -n" in run(tmp_path, "job.py").stderr


def test_an_error_names_the_users_line_and_not_a_librarys(tmp_path):
    write(tmp_path, "def sync(comm): comm.barrier()", "site-packages/library.py", prelude="")
    source = "import sys; sys.path.append('site-packages'); import library\n"
    done = launch(tmp_path, source + "if rank: library.sync(comm)", n=2)
    assert "Barrier(), waiting for rank 0  job.py:3" in done.stderr


def test_a_call_in_a_librarys_exit_handler_names_the_librarys_line(tmp_path):
    write(tmp_path, "def close(comm): comm.send(0, 1)", "site-packages/library.py", prelude="")
    source = "import atexit, sys; sys.path.append('site-packages'); import library\n"
    done = launch(tmp_path, source + "rank or atexit.register(library.close, comm)", n=2)
    assert "site-packages/library.py:2" in done.stderr


def test_a_call_on_a_librarys_own_thread_names_the_librarys_line(tmp_path):
    source = """
        from mpi4py.futures import MPICommExecutor
        with MPICommExecutor() as pool:
            pool and list(pool.map(abs, range(9)))
    """
    assert launch(tmp_path, source, "--trace", "t.json").returncode == 0
    text = (tmp_path / "t.json").read_text()
    assert "mpi4py/futures/_core.py:" in text
    assert "adapters/mpi4py" not in text


def test_mpi4pys_variables_and_thread_level_apply(tmp_path):
    source = """
        os.environ.update(MPI4PY_RC_THREAD_LEVEL="funneled", MPI4PY_PICKLE_PROTOCOL="3")
        from mpi4py import MPI
        assert (MPI.Query_thread(), MPI.pickle.PROTOCOL) == (MPI.THREAD_FUNNELED, 3)
        ThreadPoolExecutor().submit(MPI.COMM_WORLD.barrier).result()
    """
    write(tmp_path, source, prelude="import os; from concurrent.futures import ThreadPoolExecutor")
    assert "rank 0 communicates on a second thread" in run(tmp_path, "-n", 1, "job.py").stderr


def test_a_dropped_request_fails_until_that_is_allowed(tmp_path):
    source = "print(comm.recv()) if rank else comm.isend(7, 1)"
    assert "--waive requests" in launch(tmp_path, source, n=2).stderr
    assert answers(launch(tmp_path, source, "--waive", "requests", n=2)) == [7]


def test_a_message_that_is_never_received_fails_until_that_is_allowed(tmp_path):
    source = "rank or comm.send(7, 1)"
    assert "--waive requests" in launch(tmp_path, source, "--waive", "buffering", n=2).stderr
    assert launch(tmp_path, source, "--waive", "buffering,requests", n=2).returncode == 0


def test_a_buffer_that_is_read_before_wait_holds_poison(tmp_path):
    source = """
        floats, ints, unused = np.full(3, 7.0), np.full(1, 7, "i"), np.full(1, 7.0)
        requests = [comm.Irecv(floats, 0, 0), comm.Iallreduce(MPI.IN_PLACE, ints)]
        requests.append(comm.Irecv(unused, 0, 1))
        comm.Send(np.ones(2), 0)
        early = [bool(np.isnan(floats).all()), ints.tobytes().hex()]
        requests[2].Cancel()
        MPI.Request.Waitall(requests)
        print(json.dumps([early, floats.tolist(), ints.tolist(), unused.tolist()]))
    """
    late = [[1, 1, 7], [7], [7]]
    assert answers(launch(tmp_path, source, n=1)) == [[[True, "a5a5a5a5"], *late]]
    waived = launch(tmp_path, source, "--waive", "buffers", n=1)
    assert answers(waived) == [[[False, "07000000"], *late]]


def python(folder, source):
    (folder / "main.py").write_text(textwrap.dedent(source))
    done = run_to_end([sys.executable, "main.py"], cwd=folder)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.launches_mpi
def test_the_real_mpi4py_is_swapped_for_a_run_and_comes_back(tmp_path):
    source = """
        import collectives, fakehccl
        def first(comm):
            from mpi4py.util import pkl5
            from mpi4py import MPI
            return pkl5.Intracomm(MPI.COMM_WORLD).bcast(comm.rank)
        assert fakehccl.run(first, 2, engine="thread") == [0, 0]

        assert collectives.init("mpi").all_reduce(5) == 5
        from mpi4py import MPI
        from mpi4py.MPI import SUM
        from mpi4py.util import pkl5
        class Solver:
            def __init__(self): self.comm = MPI.COMM_WORLD
        solver = Solver()
        def program(_, default=MPI.COMM_WORLD):
            return pkl5.Intracomm(default).size, solver.comm.allreduce(1, SUM), MPI.get_vendor()[0]
        for engine in ("thread", None, "greenlet"):
            found = fakehccl.run(program, 3, engine=engine)
            assert found == [(3, 3, "fakehccl")] * 3, (engine, found)
            assert program(None)[:2] == (1, 1) and program(None)[2] != "fakehccl"
        assert collectives.init("mpi").all_reduce(5) == 5

        group = collectives.init("mpi").split(0)
        fakehccl.run(lambda _: group.close(), 1, engine="thread")  # as the collector might

        import early
        try: fakehccl.run(program, 2)
        except collectives.UnsupportedError as error: print(error)
    """
    (tmp_path / "early.py").write_text("from mpi4py import MPI\nRANK = MPI.COMM_WORLD.Get_rank()")
    assert "early.py:2 read MPI's rank or size as it was imported" in python(tmp_path, source)


@pytest.mark.launches_mpi
def test_real_objects_from_before_the_run_are_served_or_refused(tmp_path):
    source = """
        import functools, numpy as np, collectives, fakehccl
        from concurrent.futures import ThreadPoolExecutor
        from collectives.mpi import from_mpi4py
        from mpi4py import MPI
        from mpi4py.util import pkl5

        world = MPI.COMM_WORLD
        kept = world, [world], MPI.Intracomm(world), MPI, MPI.MAX, MPI.INT, pkl5.Intracomm(world)
        methods = world.Get_size, functools.partial(world.allreduce, 1)
        made = world.Dup(), world.Split(0).Get_rank, world.group, MPI.INT.Create_contiguous(2)

        def served(comm, given, source=MPI.ANY_SOURCE):
            in_tuple, in_list, copy, module, op, kind, pickling = kept
            top = np.array([comm.rank], "i")
            in_tuple.Allreduce(MPI.IN_PLACE, [top, kind], op)
            assert in_tuple == MPI.COMM_WORLD and isinstance(in_tuple, MPI.Intracomm)
            assert in_tuple.sendrecv(5, comm.rank, source=source) == 5
            assert pickling.sendrecv(6, comm.rank, source=comm.rank) == 6
            sizes = [each.size for each in (in_list[0], copy, module.COMM_WORLD, given)]
            sizes += [method() for method in methods] + [int(top[0]) + 1]
            return {*sizes, from_mpi4py(in_tuple).size, len(pickling.allgather(0))}

        uses = [
            lambda comm: made[0].rank,
            lambda comm: made[1](),
            lambda comm: made[2].size,
            lambda comm: from_mpi4py(made[0]),
            lambda comm: MPI.COMM_WORLD.Bcast([np.zeros(2, "i"), made[3]]),
        ]
        for engine in ("thread", "greenlet", "process"):
            assert fakehccl.run(served, 3, args=[world], engine=engine) == [{3}] * 3
            for use in uses:
                errors = fakehccl.run(use, 2, engine=engine, return_exceptions=True)
                assert all("was made by the real MPI" in str(each) for each in errors), errors
            assert {kept[0].size, made[0].size, made[1]() + 1, methods[0](), methods[1]()} == {1}
            assert kept[0].__class__ is MPI.Intracomm and type(MPI) is type(np)

        later = (world.Get_rank,)
        assert fakehccl.run(lambda comm: later[0](), 2, engine="process") == [0, 1]

        def from_a_thread(comm):
            with ThreadPoolExecutor() as pool:
                return pool.submit(methods[0]).result()
        assert fakehccl.run(from_a_thread, 2, engine="process") == [2, 2]
        try: fakehccl.run(from_a_thread, 2, engine="thread")
        except collectives.UnsupportedError as error: print(error)
        assert world.size == 1  # no run has followed this line, so none is refused for it
    """
    assert "from another thread" in python(tmp_path, source)


def test_packages_that_call_mpi_from_c_are_refused_only_in_a_rank(tmp_path):
    """These imitate petsc4py and a parallel h5py, which need libraries that pip does not have."""
    write(tmp_path, "", "petsc4py/__init__.py", prelude="")
    write(tmp_path, "COMM_WORLD = 1", "petsc4py/PETSc.py", prelude="")
    h5py = """
        from types import SimpleNamespace as Names
        _hl = Names(files=Names(_drivers={"mpio": lambda: "opened"}))
        register_driver = _hl.files._drivers.__setitem__
        def get_config(): return Names(mpi=True)
        def File(): return _hl.files._drivers["mpio"]()
    """
    write(tmp_path, h5py, "h5py.py", prelude="")
    source = """
        import fakehccl
        def use_petsc(comm):
            from petsc4py import PETSc
            return PETSc.COMM_WORLD
        def use_h5py(comm):
            from mpi4py import MPI
            import h5py
            return h5py.File()
        for use in (use_petsc, use_h5py) * 2:
            for engine in ("thread", "process"):
                print(fakehccl.run(use, 1, engine=engine, return_exceptions=True)[0])
            print(use_petsc(None) if use is use_petsc else __import__("h5py").File())
    """
    petsc, hdf5 = "petsc4py needs C handles", "h5py's driver 'mpio' needs C handles"
    lines = [line.partition(",")[0] for line in python(tmp_path, source).splitlines()]
    assert lines == [petsc, petsc, "1", hdf5, hdf5, "opened"] * 2


def test_a_program_without_mpi4py_loads_none_of_the_stand_in(tmp_path):
    source = """
        import sys, fakehccl
        def loaded(comm=None):
            parts = ("mpi4py", "fakehccl.adapters.mpi4py.", "fakehccl.runtime.mpi")
            return [name for name in sys.modules if name.startswith(parts)]
        print(fakehccl.run(loaded, 1), fakehccl.run(loaded, 1, engine="process"), loaded())
    """
    assert python(tmp_path, source) == "[[]] [[]] []\n"


def test_a_message_to_a_rank_that_returned_without_using_mpi_is_lost(tmp_path):
    done = launch(tmp_path, "if rank == 1: comm.send(1, 0)", "--waive", "buffering", n=2)
    assert done.returncode == 1
    assert "LeakError: rank 0 never received a message" in done.stderr
