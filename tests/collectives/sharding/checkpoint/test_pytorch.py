"""Checkpoints that four PyTorch processes wrote."""

import os
import pickle
import shutil
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import fakehccl
from collectives.sharding import CheckpointError, load
from fakehccl.cli.main import main
from tests.collectives.sharding.checkpoint.arrays import assert_loads, by_dim

pytestmark = pytest.mark.torch

W = np.arange(35, dtype=np.float32).reshape(7, 5)
WHOLES = {
    "model.tiles": W,
    "model.rows": W[:3].astype(ml_dtypes.bfloat16),
    "model.transposed": W.T.astype(np.int64),
    "model.parameter": W[1],
    "unsigned": W[0].astype(np.uint16),
    "scalar": np.array(2.5, np.float32),
}

SAVE = """
import sys
import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

def save(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=4)
    mesh, w = init_device_mesh("cpu", (2, 2)), torch.arange(35.0).reshape(7, 5)
    model = {
        "tiles": distribute_tensor(w, mesh, [Shard(1), Shard(0)]),
        "rows": distribute_tensor(w[:3].bfloat16(), mesh, [Shard(0), Shard(0)]),
        "transposed": w.long().T,
        "parameter": torch.nn.Parameter(w[1]),
    }
    state = {"model": model, "unsigned": w[0].to(torch.uint16), "scalar": torch.tensor(2.5)}
    dcp.save(state | {"step": 3}, checkpoint_id=f"{folder}/zip")
    writer = dcp.FileSystemWriter(
        f"{folder}/safetensors", serialization_format=SerializationFormat.SAFETENSORS
    )
    dcp.save({"model": {"tiles": model["tiles"]}}, storage_writer=writer)

torch.set_num_threads(1)
torch.multiprocessing.start_processes(save, (sys.argv[1],), 4, start_method="fork")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pytorch")
    loopback = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, "-c", SAVE, folder], env=loopback, check=True, timeout=240)
    return folder


@pytest.mark.parametrize("dim", [0, 1])
def test_loads_in_other_layouts(folder, dim):
    assert_loads(3, folder / "zip", WHOLES, by_dim(3, dim, WHOLES))
    assert_loads(1, folder / "safetensors", {"model.tiles": W})


@pytest.mark.parametrize(
    ("name", "ending"), [("zip", "pytorch, verified"), ("safetensors", "1 had no checksum")]
)
def test_only_chunks_with_a_crc_are_called_verified(folder, capsys, name, ending):
    assert main(["checkpoint", "show", str(folder / name), "--verify"]) == 0
    assert capsys.readouterr().out.rstrip().endswith(ending)


def test_objects_are_refused_by_name(folder):
    with pytest.raises(CheckpointError, match=r"'step' of .* it is a pickled object"):
        fakehccl.run(load, 1, args=(folder / "zip", {"step": None}))


@pytest.mark.parametrize("damage", ["missing", "cut", "altered"])
def test_damage_names_the_file(folder, tmp_path, damage):
    copy = shutil.copytree(folder / "zip", tmp_path / "copy")
    data = (file := copy / "__3_0.distcp").read_bytes()
    file.unlink()
    if damage != "missing":
        tile = W[4:, 3:]
        altered = data.replace(tile.tobytes(), (-tile).tobytes())
        file.write_bytes(data[:700] if damage == "cut" else altered)
    with pytest.raises(CheckpointError, match=file.name):
        assert_loads(1, copy, WHOLES)


def test_no_code_of_a_pickle_runs(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / ".metadata").write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(CheckpointError, match=r"\.metadata is damaged"):
        fakehccl.run(load, 1, args=(tmp_path,))
    assert not (tmp_path / "ran").exists()
