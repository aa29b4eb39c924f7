"""Pretended devices. Expected values come from the same code on the CPU."""

import copy
import io
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from collectives import UnsupportedError
from fakehccl.adapters.torch import distributed

pytestmark = pytest.mark.torch

MIXED = "on the same device.*cpu; move it"


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))


def batch(rows=8):
    return torch.randn(rows, 4, generator=torch.Generator().manual_seed(1))


@pytest.mark.ranks(1, device="cuda")
def test_names_copies_and_queries(comm):
    gpu, host = torch.device("cuda:0"), torch.ones(2)
    for move in (
        lambda x: x.cuda(),
        lambda x: x.to(0),
        lambda x: x.to(device="cuda", non_blocking=True),
        lambda x: x.to(torch.ones(1, device=gpu)),
        lambda x: x.type("torch.cuda.FloatTensor"),
        lambda x: torch.as_tensor(x, device=gpu),
        lambda x: torch.from_numpy(x.numpy()).to(gpu),
        lambda x: x.pin_memory().cuda(),
    ):
        moved = move(host).add_(1)
        assert (moved.device, moved.is_cuda, moved.tolist()) == (gpu, True, [2, 2])
        assert (host.device.type, host.tolist()) == ("cpu", [1, 1])
        assert moved.to(gpu) is moved
        assert moved.cpu().add_(1).numpy().tolist() == [3, 3] != moved.tolist()
    assert (moved[:1] * 2).sum().device == torch.device(0) == gpu
    assert torch.tensor([moved[0]]).device.type == "cpu"
    assert torch.ones(1, pin_memory=True).is_pinned()
    assert torch.accelerator.current_accelerator().type == "cuda"
    assert torch.cuda.device_count() == torch.accelerator.device_count() == 1
    with torch.device("cuda"):
        assert nn.Linear(1, 1).weight.device == torch.get_default_device() == gpu
    assert nn.Linear(1, 1, device="meta").to_empty(device="cuda").weight.is_cuda
    assert copy.deepcopy(model().cuda())[0].weight.is_cuda

    torch.save(moved, file := io.BytesIO())
    for where, kind in (("cuda:0", "cuda"), ("cpu", "cpu"), (lambda s, _: s.cuda(0), "cuda")):
        assert torch.load(io.BytesIO(file.getvalue()), where).device.type == kind

    generator = torch.Generator("cuda").manual_seed(1)
    assert isinstance(generator, torch.Generator)
    assert torch.equal(torch.randn(8, 4, generator=generator, device=gpu).cpu(), batch())
    torch.cuda.manual_seed(1)
    with torch.random.fork_rng(devices=[0]):
        torch.rand(1, device=gpu)
    assert torch.equal(torch.randn(8, 4, device=gpu).cpu(), batch())

    stream, start, end = torch.cuda.Stream(), torch.cuda.Event(True), torch.cuda.Event(True)
    with torch.cuda.stream(stream):
        assert torch.cuda.current_stream() == stream != torch.cuda.default_stream()
        start.record()
        moved.record_stream(stream)
    torch.cuda.current_stream().record_event(end)
    assert start.elapsed_time(end) > 0


@pytest.mark.ranks(1, device="cuda")
def test_what_hardware_would_refuse(comm):
    on_device = model().cuda()
    for loaded in (batch(), torch.from_numpy(np.ones((2, 4), "f")), *DataLoader(batch(), 8)):
        with pytest.raises(RuntimeError, match=MIXED):
            on_device(loaded)
    with pytest.raises(RuntimeError, match=MIXED):
        model()(batch().cuda())
    y = on_device(batch().cuda())
    assert (y * torch.tensor(2.0))[torch.tensor([0])].is_cuda  # scalars and indices may stay
    with pytest.raises(TypeError, match="cuda:0 device type tensor to numpy"):
        np.asarray(y.detach())
    with pytest.raises(RuntimeError, match="no cuda:1, as this server has 1"):
        y.to("cuda:1")
    with pytest.raises(UnsupportedError, match="needs a real CUDA device"):
        torch.cuda.cudart()
    with pytest.raises(UnsupportedError, match=r"torch\.cuda\.CUDAGraph exists only on"):
        torch.cuda.CUDAGraph()
    with pytest.raises(UnsupportedError, match=r"torch\.cuda\.graph exists only on"):
        torch.cuda.graph(None)
    with pytest.raises(ModuleNotFoundError):
        import torch_npu  # noqa: F401


@pytest.mark.ranks(1, device="cuda")
def test_other_spellings_of_an_operator_refuse_a_mix_too(comm):
    host = torch.ones(2, 2)
    for operator in (
        *(lambda a, b: a // b, torch.multiply, torch.max, torch.kron, torch.linalg.matmul),
        *(nn.HuberLoss(), nn.CosineSimilarity(), lambda a, b: torch.vstack([a, b])),
        *(torch.tensordot, torch.isclose, torch.Tensor.isclose),
    ):
        assert operator(host.cuda(), host.cuda()).is_cuda
        with pytest.raises(RuntimeError, match=MIXED):
            operator(host.cuda(), host)
    assert torch.tensordot(host.cuda(), host.cuda(), dims=torch.tensor(1)).is_cuda


@pytest.mark.ranks(1, device="cuda")
def test_comparisons_refuse_a_mix(comm):
    host, scalar = torch.ones(2), torch.tensor(1.0)
    for compare in (torch.equal, torch.allclose, torch.Tensor.equal, torch.Tensor.allclose):
        assert compare(host.cuda(), host.cuda()) is True
        with pytest.raises(RuntimeError, match=MIXED):
            compare(host, host.cuda())
    assert torch.allclose(host.cuda(), scalar)
    with pytest.raises(RuntimeError, match=MIXED):
        torch.equal(scalar.cuda(), scalar)

    torch.testing.assert_close(host.cuda(), host.cuda())
    torch.testing.assert_close(host.cuda(), host, check_device=False)
    with pytest.raises(AssertionError, match="not close"):
        torch.testing.assert_close(host.cuda(), 2 * host, check_device=False)
    with pytest.raises(AssertionError, match="'device' do not match: cuda:0 != cpu"):
        torch.testing.assert_close(host.cuda(), host)


@pytest.mark.ranks(1, device="cuda")
def test_recurrent_layers_refuse_a_mix(comm):
    x, lengths = batch(), torch.tensor([3, 4])
    for kind in (nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell, nn.RNNCell):
        layer, state = kind(4, 3).cuda(), torch.zeros(8 if "Cell" in kind.__name__ else 1, 3)
        assert layer(x.cuda())[0].is_cuda
        with pytest.raises(RuntimeError, match=MIXED):
            layer(x)
        with pytest.raises(RuntimeError, match=MIXED):
            kind(4, 3)(x.cuda())
        with pytest.raises(RuntimeError, match=MIXED):
            layer(x.cuda(), (state, state) if "LSTM" in kind.__name__ else state)

    layer, steps = nn.LSTM(4, 3).cuda(), x.view(4, 2, 4)
    packed = pack_padded_sequence(steps.cuda(), lengths, enforce_sorted=False)
    padded, found = pad_packed_sequence(layer(packed)[0])
    assert padded.is_cuda
    assert torch.equal(found, lengths)  # lengths and batch sizes stay on the CPU
    assert torch.equal(packed.batch_sizes, torch.tensor([2, 2, 2, 1]))
    for moved in (packed.cpu(), packed.to("cpu")):
        assert moved.data.is_cpu
        nn.LSTM(4, 3)(moved)
        with pytest.raises(RuntimeError, match=MIXED):
            layer(moved)
        assert layer(moved.cuda(0))[0].data.is_cuda
    with pytest.raises(RuntimeError, match=MIXED):
        layer(pack_padded_sequence(steps, lengths, enforce_sorted=False))


@pytest.mark.ranks(2, device="cuda")
def test_what_nccl_would_refuse(comm, torch_distributed):
    assert dist.get_backend() == "nccl"
    with pytest.raises(ValueError, match=r"call module.to\('cuda:0'\) first"):
        DistributedDataParallel(model(), device_ids=[0])
    with pytest.raises(RuntimeError, match="nccl cannot reach a CPU tensor"):
        dist.all_reduce(torch.ones(2))
    mixed = dist.new_group(backend="cpu:gloo,cuda:nccl")
    dist.all_reduce(bits := torch.tensor(1 + comm.rank), dist.ReduceOp.BOR, mixed)
    assert bits == 3
    with pytest.raises(RuntimeError, match="ranks 0 and 1 both use cuda:0"):
        dist.all_reduce(torch.ones(2).cuda())


@pytest.mark.ranks(1, device="cuda")
def test_devices_hold_in_backward_recomputation_and_threads(comm):
    seen = []

    def block(x):
        seen.append(x.device.type)
        return nn.functional.dropout(x * torch.full((4,), 3.0, device="cuda")).sin()

    def gradient(run):
        torch.manual_seed(0)
        x = batch().cuda().requires_grad_()
        x.register_hook(lambda grad: grad + torch.ones(4, device="cuda"))
        run(x).sum().backward()
        assert x.grad.is_cuda
        return x.grad

    expected = gradient(block)
    for is_reentrant in (False, True):
        found = gradient(lambda x: checkpoint(block, x * 1, use_reentrant=is_reentrant))  # noqa: B023
        assert torch.equal(found, expected)
    (thread := threading.Thread(target=lambda: block(batch().to(0)))).start()
    thread.join()
    assert seen == ["cuda"] * 6


def train(net, device, x, *, scales=False, **options):
    optimizer, losses = torch.optim.AdamW(net.parameters(), 0.1, **options), []
    scaler = torch.amp.GradScaler(device, init_scale=8.0, enabled=scales)
    for _ in range(3):
        with torch.autocast(device, torch.float16, enabled=scales):
            loss = net(x).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["cuda", "npu"])
def test_first_use_starts_it_and_wrappers_give_the_losses_of_the_cpu(comm, kind):
    dist.init_process_group("gloo")
    x = batch().chunk(2)[comm.rank]
    expected = train(DistributedDataParallel(model()), "cpu", x)
    mixed = train(DistributedDataParallel(model()), "cpu", x, scales=True, fused=True)
    dist.destroy_process_group()
    assert not torch.cuda.is_available()

    if kind == "npu":
        import torch_npu  # noqa: F401
    getattr(torch, kind).set_device(comm.rank)
    device = torch.device(kind, comm.rank)
    dist.init_process_group(device_id=device)
    assert dist.get_backend() == {"cuda": "nccl", "npu": "hccl"}[kind]

    def ddp():
        return DistributedDataParallel(model().to(comm.rank), device_ids=[comm.rank])

    assert train(ddp(), kind, x) == expected  # DDP moves its inputs
    x = getattr(x, kind)()
    assert train(ddp(), kind, x, scales=True, fused=True) == mixed != expected
    assert train(torch.compile(ddp(), backend="aot_eager"), kind, x) == expected
    mesh = init_device_mesh(kind, (2,))
    assert mesh.device_type == kind
    assert train(fully_shard(model(), mesh=mesh), kind, x) == pytest.approx(expected)
    fsdp = FullyShardedDataParallel(model(), device_id=comm.rank, sync_module_states=True)
    assert train(fsdp, kind, x) == pytest.approx(expected)
    assert torch.equal(distribute_tensor(batch(), mesh, [Shard(0)]).to_local() + x, 2 * x)
    alone = dist.split_group(split_ranks=[[0], [1]])
    assert (alone.size(), dist.get_process_group_ranks(alone)) == (1, [comm.rank])
    pair, total = dist.split_group(split_ranks=[[0, 1]]), torch.ones((), device=device)
    dist.all_reduce(total, group=pair)
    assert total == 2


@pytest.mark.ranks(3, device="cuda")
def test_sync_batch_norm_is_that_of_the_whole_batch(comm, torch_distributed):
    torch.cuda.set_device(comm.rank)
    whole, rows = batch(18).double().view(6, 3, 4).requires_grad_(), [1, 2, 3]
    plain = nn.BatchNorm1d(3).double()
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)).cuda()
    ddp = DistributedDataParallel(synced, device_ids=[comm.rank])
    own = whole.detach().split(rows)[comm.rank].cuda().requires_grad_()
    plain(whole).pow(3).sum().backward()
    ddp(own).pow(3).sum().backward()
    torch.testing.assert_close(own.grad.cpu(), whole.grad.split(rows)[comm.rank])
    torch.testing.assert_close(3 * synced.weight.grad.cpu(), plain.weight.grad)
    torch.testing.assert_close(3 * synced.bias.grad.cpu(), plain.bias.grad)
    torch.testing.assert_close(synced.state_dict(), plain.state_dict(), check_device=False)


@pytest.mark.ranks(2)
def test_transfer_to_npu(comm):
    import torch_npu
    from torch_npu.contrib import transfer_to_npu  # noqa: F401

    torch.cuda.set_device(comm.rank)
    dist.init_process_group("nccl")
    x = torch.ones(2, 2).cuda()
    assert (dist.get_backend(), str(x.device), x.is_npu) == ("hccl", f"npu:{comm.rank}", True)
    with torch_npu.npu.amp.autocast():
        assert (x @ x).dtype == torch.float16
    with pytest.raises(UnsupportedError, match=r"torch_npu\.npu_rms_norm exists only on"):
        torch_npu.npu_rms_norm(x, x)
    with pytest.raises(UnsupportedError, match=r"torch_npu\.profiler\.profile exists only on"):
        torch_npu.profiler.profile(activities=[torch_npu.profiler.ProfilerActivity.NPU])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_index", [False, True])
def test_a_device_id_may_be_the_first_use_of_a_device(comm, is_index):
    assert not torch.cuda.is_available()
    dist.init_process_group(device_id=comm.rank if is_index else torch.device("cuda", comm.rank))
    assert (dist.get_backend(), torch.cuda.is_available()) == ("nccl", True)
    dist.all_reduce(total := torch.ones(1, device=f"cuda:{comm.rank}"))
    assert total.item() == 2


def shifted(x: torch.Tensor):
    return x.to(torch.float64) + torch.ones(2, device=x.device) + torch.tensor([1.0, 2.0])


@pytest.mark.ranks(1)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*deprecated")
def test_a_cpu_program_notices_nothing(comm):
    assert not torch.cuda.is_available()
    assert not torch.overrides.has_torch_function((torch.ones(1),))
    for compiled in (
        torch.jit.script(shifted),
        torch.compile(shifted, backend="aot_eager", fullgraph=True),
    ):
        assert compiled(torch.ones(2)).tolist() == [3, 4]
    with torch.device("meta"):
        assert torch.zeros(1).is_meta
    with distributed(comm):  # torch now lists the tensor methods again
        widen = torch.compile(lambda x: torch.Tensor.to(x, float), backend="eager", fullgraph=True)
        assert widen(torch.ones(1)).dtype == torch.float64

    on_device = torch.compile(
        lambda x: x.to("cuda") + torch.arange(2, device="cuda"), backend="aot_eager", fullgraph=True
    )
    x = torch.ones(2, device="cuda")
    with torch.autocast("cuda"):
        assert torch.is_autocast_enabled("cuda")
        assert on_device(x).tolist() == [1, 2]
