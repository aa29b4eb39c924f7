"""`fakehccl run` on scripts that know only PyTorch. A launch is slow, so each does much."""

import re
import textwrap

import pytest

from benchmarks import torch_ranks
from tests.support.launcher import BACKENDS, fakehccl_run
from tests.support.mpi import mpiexec

pytestmark = pytest.mark.torch


@pytest.fixture
def script(tmp_path):
    def write(text):
        path = tmp_path / "train.py"
        path.write_text(textwrap.dedent(text).lstrip())
        return path

    return write


def output(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_way_to_ask_is_served_and_announced_once(script, backend):
    path = script("""
        import os, torch, torch.distributed as dist
        from torch.distributed import init_process_group
        from torch.distributed.device_mesh import init_device_mesh

        rank = int(os.environ["RANK"])
        starts = [
            lambda: init_process_group("hccl"),
            lambda: init_process_group("nccl"),
            lambda: init_process_group("nccl", "tcp://127.0.0.1:1", rank=rank, world_size=2),
            lambda: init_process_group("mpi"),
            lambda: init_process_group("cpu:gloo,cuda:nccl"),
            lambda: init_device_mesh("cpu", (2,)),
        ]
        for start in starts:
            if dist.is_initialized():
                dist.destroy_process_group()
            start()
            x = torch.tensor(rank + 1)
            dist.all_reduce(x, group=dist.new_group(backend="gloo"))
            print(dist.get_backend(), x.item())
        dist.all_reduce(x, async_op=True)  # never waited on, and the group is never destroyed
    """)
    done = fakehccl_run("-n", 2, "--backend", backend, path)
    names = ["hccl", "nccl", "nccl", "mpi", "cpu:gloo,cuda:nccl", "gloo"]
    assert sorted(re.findall(r"(\S+) 3$", output(done), re.M)) == sorted(2 * names)
    for asked in ("backend 'nccl'", "backend 'gloo'", "backend 'mpi'", "default backend"):
        assert done.stderr.count(f"{asked} is served on") == 1
    assert "Warning" not in done.stderr


@pytest.mark.launches_mpi
def test_a_seed_gives_each_rank_its_own_draws_on_both_backends(script):
    path = script("import torch; print(torch.rand(()).item())")
    emulated, mpi = (
        sorted(output(fakehccl_run("-n", 2, "--seed", 3, "--backend", name, path)).splitlines())
        for name in ("fakehccl", "mpi")
    )
    assert emulated == mpi
    assert len({line.split()[-1] for line in emulated}) == 2


BUGS = {
    "a collective on one rank": (
        "if rank == 0: dist.all_reduce(torch.ones(3))",
        "DeadlockError",
    ),
    "different numbers of batches": (
        "for _ in range(3 + rank): model(torch.ones(2)).sum().backward()",
        "DeadlockError",
    ),
    "different dtypes": (
        "DDP(torch.nn.Linear(2, 2).to([torch.float32, torch.float64][rank]))",
        "MismatchError",
    ),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("line", "error"), BUGS.values(), ids=BUGS)
def test_a_classic_bug_is_reported_with_its_line(script, backend, line, error):
    path = script(f"""
        import torch, torch.distributed as dist
        from torch.nn.parallel import DistributedDataParallel as DDP
        dist.init_process_group("gloo")
        rank, model = dist.get_rank(), DDP(torch.nn.Linear(2, 2))
        {line}
        dist.destroy_process_group()
    """)
    done = fakehccl_run("-n", 2, "--backend", backend, path.name, cwd=path.parent)
    assert done.returncode == 1
    assert "train.py:5" in done.stderr.partition(f"{error}: ")[2]


@pytest.mark.parametrize("backend", BACKENDS)
def test_spawn_starts_ranks(script, backend):
    path = script("""
        import os, torch, torch.distributed as dist, torch.multiprocessing as mp

        torch.manual_seed(1)
        visits = []

        def work(rank, port, notes, shared, queue):
            visits.append(rank)
            notes.append(rank)
            store = dist.TCPStore("127.0.0.1", port, 3, is_master=rank == 0)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=3)
            store.set(f"key{rank}", str(rank))
            x = torch.tensor(int(store.get("key2")) + rank)
            dist.all_reduce(x)
            shared[rank] = x
            draw = torch.rand(())
            queue.put((visits, notes, draw.item(), draw.dtype))

        if __name__ == "__main__":
            draw = torch.rand(()).item()
            torch.set_default_dtype(torch.float64)
            for join in (True, False):
                shared, queue = torch.zeros(3), mp.get_context("spawn").SimpleQueue()
                context = mp.spawn(work, (29500, ["x"], shared, queue), nprocs=3, join=join)
                assert join or context.join()
                assert sorted(queue.get() for _ in range(3)) == [
                    ([rank], ["x", rank], draw, torch.float32) for rank in range(3)
                ]
                print(shared.tolist(), visits, dist.is_initialized())
    """)
    assert output(fakehccl_run("--backend", backend, path)) == "[9.0, 9.0, 9.0] [] False\n" * 2


def test_forked_ranks_inherit_closures_and_run_beside_the_script(script):
    path = script("""
        import torch, torch.distributed as dist, torch.multiprocessing as mp
        queue = mp.Queue()

        def main(scale):
            def work(rank):
                dist.init_process_group("gloo")
                dist.all_reduce(x := torch.tensor(scale * queue.get()))
                print(x.item())

            context = mp.start_processes(work, nprocs=2, join=False, start_method="fork")
            assert len(context.pids()) == 2 and not context.join(0.1)
            assert [(p.is_alive(), p.exitcode) for p in context.processes] == [(True, None)] * 2
            queue.put(1), queue.put(2)
            assert context.join()
            assert [(p.is_alive(), p.exitcode) for p in context.processes] == [(False, 0)] * 2

        main(10)
    """)
    assert sorted(output(fakehccl_run(path)).splitlines()) == ["[rank 0] 30", "[rank 1] 30"]


def test_each_rank_may_set_what_a_process_sets_only_once(script):
    path = script("""
        import torch, torch.multiprocessing as mp
        torch.set_num_interop_threads(3)
        mp.set_start_method("spawn")
        print(torch.get_num_interop_threads(), mp.get_start_method())
    """)
    assert output(fakehccl_run("-n", 2, path)).count("3 spawn") == 2


SPAWNS_TOO_FEW = """
    import torch.distributed as dist, torch.multiprocessing as mp

    def work(rank):
        dist.init_process_group("gloo", rank=rank, world_size=4)

    if __name__ == "__main__":
        mp.spawn(work, nprocs=2)
"""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "rank 1 of 4, but it runs as rank 1 of 2"),
        (("-n", 2), "leave out -n, and"),
        pytest.param(
            ("-n", 1, "--backend", "mpi"),
            "leave out -n, and",
            marks=pytest.mark.launches_mpi,
        ),
    ],
)
def test_a_wrong_count_of_ranks_is_explained(script, options, message):
    done = fakehccl_run(*options, script(SPAWNS_TOO_FEW))
    assert done.returncode == 1
    assert message in done.stderr


@pytest.mark.parametrize(
    "start",
    [
        "import collectives.adapters.torch as it; block = nullcontext(it.init_process_group())",
        "import fakehccl.adapters.torch as it; block = it.distributed(collectives.init())",
    ],
    ids=["collectives", "fakehccl"],
)
def test_an_adapter_may_be_the_first_to_import_torch(script, start):
    path = script(f"""
        from contextlib import nullcontext
        import collectives
        {start}
        import torch
        with block:
            print("size", torch.distributed.get_world_size())
    """)
    assert output(fakehccl_run("-n", 2, path)).count("size 2") == 2


def test_a_script_without_torch_does_not_load_it(script):
    path = script("import sys; print([name for name in sys.modules if 'torch' in name])")
    assert output(fakehccl_run("-n", 1, path)).endswith("[]\n")


@pytest.mark.launches_mpi
def test_the_adapter_needs_only_mpiexec(script):
    path = script("""
        import time, torch, torch.distributed as dist
        import collectives.adapters.torch

        collectives.adapters.torch.init_process_group()
        if dist.get_rank() == 0:
            dist.group.WORLD.get_group_store().set("note", "left")
        else:
            time.sleep(0.5)  # rank 0 has destroyed its group by now
            assert dist.group.WORLD.get_group_store().get("note") == b"left"
        dist.destroy_process_group()

        collectives.adapters.torch.init_process_group()
        x = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(x)
        print(f"{dist.get_backend()} {x}")
        dist.all_reduce(x, async_op=True)
    """)
    assert output(mpiexec(2, path)).count("gloo 3") == 2


def test_a_transformer_trains_on_64_ranks_as_in_one_process():
    losses = torch_ranks.losses_in(output(fakehccl_run("-n", 64, torch_ranks.SCRIPT)))
    assert losses == pytest.approx(torch_ranks.losses_of_one_process(), rel=1e-5)
    assert losses[-1] < losses[0]


def test_a_world_of_one_says_how_to_get_more(tmp_path):
    (path := tmp_path / "job.py").write_text(
        "import torch.distributed as dist\ndist.init_process_group('gloo')"
    )
    assert "the world has one rank, so nothing is exchanged; give -n" in fakehccl_run(path).stderr
