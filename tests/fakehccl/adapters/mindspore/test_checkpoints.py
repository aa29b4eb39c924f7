"""Rank folders, with MindSpore's compiler and its conversion tools as the oracle."""

import json
import shutil
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops
from safetensors.numpy import load_file

import fakehccl
from collectives.sharding import CheckpointError, Layout, Mesh, ShardedArray, save
from fakehccl import Hccl
from fakehccl.adapters.mindspore import swap_in
from fakehccl.cli.main import main
from tests.collectives.sharding.checkpoint.arrays import assert_loads, by_dim, save_on

pytestmark = pytest.mark.mindspore

RNG = np.random.default_rng(0)
WHOLES = {
    "w": RNG.standard_normal((64, 32)).astype(np.float32),
    "v": RNG.standard_normal((32, 64)).astype(np.float32),
}
GRID = Mesh((2, 2, 2))
OURS = {"w": Layout(GRID, (2, 0)), "v": Layout(GRID, (None, (1, 2)))}


class Net(nn.Cell):
    def __init__(self, two_axes):
        super().__init__()
        self.w, self.v = (ms.Parameter(ms.Tensor(x), name) for name, x in WHOLES.items())
        self.matmul = ops.MatMul(transpose_b=True).shard(((4, 1), (2, 1)))
        rows = ms.Layout((2, 2, 2), ("a", "b", "c"))(("c", "a"), "None")
        self.add = ops.Add().shard((rows, rows) if two_axes else ((2, 2), (2, 2)))

    def construct(self, x):
        return self.add(self.matmul(x, self.w), self.v)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved_by_mindspore(strategy, *, two_axes=False, optimizer_shards=0, **options):
    """Compile as each of 8 ranks, and save that rank's slices into `ranks`."""
    shard_config = {
        "parallel_optimizer_threshold": 0,
        "optimizer_weight_shard_size": optimizer_shards or -1,
    }
    with Hccl().override(), swap_in(compiler=True):
        try:
            for rank in range(8):
                Hccl().rank_id = rank
                ms.set_auto_parallel_context(
                    parallel_mode="semi_auto_parallel",
                    device_num=8,
                    global_rank=rank,
                    full_batch=True,
                    strategy_ckpt_config={"save_file": strategy},
                    enable_parallel_optimizer=bool(optimizer_shards),
                    parallel_optimizer_config=shard_config,
                )
                net = Net(two_axes).set_train()
                net.compile(ms.Tensor(np.ones((32, 32), np.float32)))
                assert net.w.size < WHOLES["w"].size
                Path(f"ranks/rank_{rank}").mkdir(parents=True)
                ms.save_checkpoint(net, f"ranks/rank_{rank}/net", integrated_save=False, **options)
        finally:
            ms.reset_auto_parallel_context()


@pytest.mark.parametrize(
    ("strategy", "options"),
    [
        ("s.json", {"format": "safetensors"}),
        ("s.ckpt", {}),
        ("s.json", {"two_axes": True, "optimizer_shards": 2, "crc_check": True}),
        ("s.ckpt", {"two_axes": True, "optimizer_shards": -1, "format": "safetensors"}),
    ],
)
def test_reads_what_mindspore_saves(strategy, options):
    saved_by_mindspore(strategy, **options)
    assert_loads(3, "ranks", WHOLES, by_dim(3, 1, WHOLES), strategy=strategy)


@pytest.mark.parametrize("format", ["ckpt", "safetensors"])
def test_damage_names_the_file(format):
    saved_by_mindspore("s.json", format=format, crc_check=True)
    with pytest.raises(CheckpointError, match=r"no strategy\.json.*strategy="):
        assert_loads(1, "ranks", WHOLES)
    clean = (file := Path(f"ranks/rank_1/net.{format}")).read_bytes()
    for data in (clean[:-100], clean[:-100] + bytes([clean[-100] ^ 1]) + clean[-99:]):
        file.write_bytes(data)
        with pytest.raises(CheckpointError, match=f"{file} is damaged"):
            assert_loads(1, "ranks", WHOLES, strategy="s.json")
    shutil.rmtree("ranks/rank_1")
    assert_loads(
        1, "ranks", {"w": WHOLES["w"]}, by_dim(1, 0, {"w": WHOLES["w"]}), strategy="s.json"
    )
    shutil.rmtree("ranks/rank_0")
    with pytest.raises(CheckpointError, match="ranks/rank_0 is missing or lacks 'v'"):
        assert_loads(1, "ranks", WHOLES, strategy="s.json")


@pytest.mark.parametrize("format", ["ckpt", "safetensors"])
@pytest.mark.parametrize("crc_check", [False, True])
def test_only_a_file_with_a_crc_is_called_verified(capsys, format, crc_check):
    net = [{"name": "w", "data": ms.Tensor(WHOLES["w"])}]
    ms.save_checkpoint(net, "one", format=format, crc_check=crc_check)
    assert main(["checkpoint", "show", f"one.{format}", "--verify"]) == 0
    assert capsys.readouterr().out.endswith(", verified\n" if crc_check else "had no checksum\n")


def test_scalars_and_strings_in_one_file():
    net = [{"name": "w", "data": ms.Tensor(WHOLES["w"])}]
    ms.save_checkpoint(net, "one.ckpt", append_dict={"rate": 0.5, "note": "text"})
    assert_loads(2, "one.ckpt", {"w": WHOLES["w"], "rate": np.array(0.5, np.float32)})


def assert_is_whole(file):
    joined = load_file(file)
    for name, whole in WHOLES.items():
        np.testing.assert_array_equal(joined[name], whole, strict=True)


def test_mindspore_reads_what_we_save():
    save_on(8, "ours", WHOLES, OURS, format="mindspore")
    ms.transform_checkpoints(
        "ours", "joined", "all", "ours/strategy.json", output_format="safetensors"
    )
    assert_is_whole("joined/rank_0/all0.safetensors")
    assert_loads(2, "ours", WHOLES, by_dim(2, 0, WHOLES))


def test_mindspore_reads_the_stages_of_a_pipeline():
    def program(world):
        stage, name = world.split(world.rank // 2), "wv"[world.rank // 2]
        x = ShardedArray.from_global(stage, WHOLES[name], Layout(Mesh(2), (None, 0)))
        save("ours", {name: x, "step": 3}, comm=world, format="mindspore")

    fakehccl.run(program, 4)
    ms.unified_safetensors("ours", "ours/strategy.json", "joined", max_process_num=1)
    assert_is_whole("joined/part0.safetensors")
    assert_loads(1, "ours", WHOLES | {"step": np.array(3)})
    layouts = json.loads(Path("ours/strategy.json").read_text())["parallel_layout_item"]
    Path("one_stage.json").write_text(json.dumps({"parallel_layout_item": {"w": layouts["0-w"]}}))
    with pytest.raises(CheckpointError, match=r"is for 2 ranks.*merge_pipeline_strategys"):
        assert_loads(1, "ours", WHOLES, strategy="one_stage.json")


def test_the_command_cuts_as_the_compiler_does():
    saved_by_mindspore("s.json", format="safetensors")
    save_on(3, "ours", WHOLES, by_dim(3, 0, WHOLES))
    assert (
        main(["checkpoint", "convert", "ours", "cut", "--like", "s.json", "--format", "mindspore"])
        == 0
    )
    for rank in range(8):
        theirs = load_file(f"ranks/rank_{rank}/net.safetensors")
        ours = ms.load_checkpoint(
            f"cut/rank_{rank}/checkpoint_{rank}.safetensors", format="safetensors"
        )
        for name in WHOLES:
            np.testing.assert_array_equal(ours[name].asnumpy(), theirs[name], strict=True)
