"""A suite that starts its own ranks, as written for GPUs. test_spawning.py runs it."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing._internal.common_distributed import MultiProcessTestCase
from torch.testing._internal.distributed._tensor.common_dtensor import DTensorTestBase, with_comms

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs GPUs")


def worker(rank, size, fault=None, queue=None):
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="12355")
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", rank=rank, world_size=size)
    if fault == "raise" and rank == 1:
        raise KeyError("the cause")
    x = torch.full((2 + (rank if fault == "mismatch" else 0),), rank + 1.0, device="cuda")
    dist.all_reduce(x)
    if queue is not None:
        queue.put(x.tolist())
    dist.destroy_process_group()


def test_processes():
    context = mp.get_context("fork")
    queue = context.Queue()
    processes = [context.Process(target=worker, args=(rank, 3, None, queue)) for rank in range(3)]
    for process in processes:
        process.start()
    assert [queue.get() for _ in processes] == [[6, 6]] * 3
    for process in processes:
        process.join()
        assert process.exitcode == 0


def test_failure():
    with pytest.raises(mp.ProcessRaisedException, match="KeyError: 'the cause'") as caught:
        mp.spawn(worker, (2, "raise"), 2)
    assert caught.value.error_index == 1


@pytest.mark.parametrize(
    ("size", "fault", "message"),
    [(2, "mismatch", "MismatchError.*differs"), (3, None, "DeadlockError: rank 2 never came")],
)
def test_faults(size, fault, message):
    with pytest.raises(mp.ProcessRaisedException, match=message):
        mp.start_processes(worker, (size, fault), 2, start_method="fork")


def with_an_uneven_list(rank, path):
    dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=2)
    parts = [torch.zeros(2), torch.zeros(1, 2)]  # gloo refuses the second shape
    dist.all_gather(parts, torch.full((2,), rank + 1.0))
    assert parts[1].tolist() == [[2, 2]]


def test_a_waived_check(tmp_path):
    mp.start_processes(with_an_uneven_list, (tmp_path / "store",), 2, start_method="fork")


class TestWithAStore(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._start_processes(mp.get_context("fork").Process)

    def test_that_deadlocks(self):
        store = dist.FileStore(self.file_name, 2)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=2)
        dist.recv(torch.ones(1), 1 - self.rank)


class TestDTensor(DTensorTestBase):
    world_size = 2

    @with_comms
    def test_dtensor(self):
        assert (self.device_type, dist.get_backend()) == ("cuda", "nccl")
        whole = torch.arange(6.0, device=self.device_type)
        sharded = distribute_tensor(whole, self.build_device_mesh(), [Shard(0)])
        self.assertEqual((sharded * 2).full_tensor(), whole * 2)  # noqa: PT009
