"""A test of DDP against one model that sees the whole batch.

pytest examples/torch_ddp_test.py
mpiexec -n 4 pytest --with-mpi examples/torch_ddp_test.py
"""

import copy

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel


@pytest.mark.ranks(2, 4)
def test_gradients_match_the_whole_batch(comm, torch_distributed):
    torch.manual_seed(0)
    batch, whole = torch.randn(8, 3), torch.nn.Linear(3, 2)
    sharded = DistributedDataParallel(copy.deepcopy(whole))
    whole(batch).square().mean().backward()
    sharded(batch.chunk(comm.size)[comm.rank]).square().mean().backward()
    torch.testing.assert_close(sharded.module.weight.grad, whole.weight.grad)
