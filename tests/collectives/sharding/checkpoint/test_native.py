"""Our own format: any layout to any other, all or nothing, and damage that names its file."""

import json
import shutil
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

import fakehccl
from collectives import MismatchError
from collectives.sharding import (
    CheckpointError,
    Layout,
    LayoutError,
    Mesh,
    Parameter,
    ShardedArray,
    load,
    save,
)
from collectives.sharding.checkpoint import native
from fakehccl.cli.main import main
from fakehccl.testing import layouts, meshes
from tests.collectives.sharding.checkpoint.arrays import WHOLES, W, assert_loads, by_dim, save_on
from tests.support.mpi import mpiexec
from tests.support.paths import DATA
from tests.support.properties import seeded

VERSION_1 = DATA / "checkpoint_v1"


@pytest.fixture
def saved(tmp_path):
    save_on(4, tmp_path / "saved", WHOLES, by_dim(4, 0))
    return tmp_path / "saved"


def shard_files(path):
    return sorted(path.glob("*/*.safetensors"))


@seeded(40)
@given(st.data())
def test_any_layout_loads_as_any_other(data):
    shape = data.draw(st.lists(st.sampled_from([5, 1, 8, 3, 0]), max_size=3))
    dtype = data.draw(st.sampled_from(["f8", "f2", "u1", "c8", "c16"]))
    whole = np.array(np.random.default_rng(0).random(shape) * 200, dtype)
    before = data.draw(layouts(meshes(4), shape, partial=True))
    after = data.draw(layouts(meshes(6), shape))
    with tempfile.TemporaryDirectory() as path, pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "BLOCK_BYTES", 48)
        save_on(4, path, {"x": whole}, {"x": before})
        assert_loads(6, path, {"x": whole}, {"x": after})
        stored = [x for file in shard_files(Path(path)) for x in load_file(file).values()]
    assert sum(x.nbytes for x in stored) == whole.nbytes


def test_a_checkpoint_of_version_1_still_opens():
    assert_loads(2, VERSION_1, {"w": np.arange(12, dtype=np.float32).reshape(3, 4)})


def test_parameters_numbers_and_groups(tmp_path):
    def program(world):
        stage = world.split(world.rank // 2)
        lazy = Parameter(stage, f"w{world.rank // 2}", init="normal", shape=(5, 2))
        with pytest.raises(ValueError, match=r"arrays on a group.*pass comm="):
            save(tmp_path, {lazy.name: lazy})
        with pytest.raises(MismatchError, match="two arrays named 'w'; give each its own"):
            save(tmp_path, {"w": lazy}, comm=world)
        save(tmp_path, {lazy.name: lazy, "step": 3}, comm=world)
        assert lazy.layout is None
        return lazy.to_global()

    first, _, second, _ = fakehccl.run(program, 4)
    assert_loads(1, tmp_path, {"step": np.array(3), "w0": first, "w1": second})


def test_a_lone_rank_reads_only_its_own_blocks(tmp_path):
    big = np.arange(2**22, dtype=np.float32).reshape(2048, -1)  # 16 blocks
    save_on(2, tmp_path, {"x": big}, by_dim(2, 0, {"x": big}))
    first, second = shard_files(tmp_path)
    second.unlink()
    data = bytearray(first.read_bytes())
    data[data.index(big[0].tobytes()) + 9] ^= 1
    first.write_bytes(data)

    def program(comm, dims=(0, None)):
        tracemalloc.start()
        try:
            x = load(comm, tmp_path, {"x": Layout(Mesh((4, 2)), dims)})["x"]
            return x.local, tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    for dims, expected in ((0, None), big[512:1024]), ((0, 1), big[512:1024, :1024]):
        dry = fakehccl.dry_run(program, 8, rank=2, args=(dims,))
        np.testing.assert_array_equal(dry.result[0], expected)
        assert dry.result[1] < 2 * expected.nbytes
        assert not dry.calls
    with pytest.raises(CheckpointError, match=f"{first} is damaged: block 0 of 'x' does not match"):
        fakehccl.dry_run(program, 8, rank=0)
    with pytest.raises(CheckpointError, match=f"{second} is missing"):
        fakehccl.dry_run(program, 8, rank=7)


def test_no_change_of_a_byte_gives_other_values(tmp_path):
    wholes = {"w": W[:2, :2]}
    save_on(1, tmp_path, wholes, by_dim(1, 0, wholes))
    for file in (tmp_path / "checkpoint.json", *shard_files(tmp_path)):
        clean = file.read_bytes()
        flipped = [clean[:i] + bytes([clean[i] ^ 1]) + clean[i + 1 :] for i in range(len(clean))]
        for data in (*flipped, clean[:-1], clean[:9], b"", clean + b"x"):
            file.write_bytes(data)
            with pytest.raises(CheckpointError, match=file.name):
                assert_loads(1, tmp_path, wholes)
        file.write_bytes(clean)


def test_an_index_may_be_formatted_anew_but_not_be_newer(saved):
    index = saved / "checkpoint.json"
    contents = json.loads(index.read_text())
    index.write_text(json.dumps(contents, indent=2, sort_keys=True), "utf-8-sig", newline="\r\n")
    assert_loads(3, saved, WHOLES, by_dim(3, 1))
    index.write_text(json.dumps(contents | {"version": 2}))
    with pytest.raises(CheckpointError, match=r"has version 2 of the format.*upgrade fakehccl"):
        assert_loads(1, saved, WHOLES)


def test_a_new_save_replaces_only_the_old_one(saved):
    (saved / "notes.txt").write_text("mine")
    save_on(2, saved, {"w": -W}, by_dim(2, 1))
    assert_loads(1, saved, {"w": -W})
    assert len(shard_files(saved)) == 2
    assert (saved / "notes.txt").read_text() == "mine"


def test_a_foreign_index_is_not_replaced(tmp_path):
    (tmp_path / "checkpoint.json").write_text("{}")
    with pytest.raises(CheckpointError, match="not the index of a fakehccl checkpoint"):
        save_on(2, tmp_path, WHOLES, by_dim(2, 0))
    assert (tmp_path / "checkpoint.json").read_text() == "{}"


@pytest.mark.parametrize("step", ["write_tensors", "write_file"])
def test_a_full_disk_on_one_rank_raises_on_all_and_keeps_the_old_one(saved, monkeypatch, step):
    working = getattr(native, step)

    def full(file, *args):
        if file.name in ("rank-00001.safetensors", "checkpoint.json"):
            raise OSError(28, "No space left on device", str(file))
        working(file, *args)

    def program(comm):
        with pytest.raises(CheckpointError, match=r"failed on rank \d: .*No space left"):
            save(saved, {"w": ShardedArray.from_global(comm, -W, Layout(Mesh(2), (0, None)))})
        return True

    monkeypatch.setattr(native, step, full)
    assert fakehccl.run(program, 2) == [True, True]
    assert_loads(2, saved, WHOLES)


KILLED = """
import os, signal, sys
import collectives
from collectives.sharding import Layout, Mesh, initialize, save
from collectives.sharding.checkpoint import native

def write_half(file, tensors):
    file.write_bytes(b"half a file")
    os.kill(os.getpid(), signal.SIGKILL)

comm = collectives.init("mpi")
if comm.rank == 1:
    native.write_tensors = write_half
save(sys.argv[1], {"w": initialize(comm, "ones", (16, 8), Layout(Mesh(2), (0, None)))})
"""


@pytest.mark.launches_mpi
def test_a_rank_that_is_killed_leaves_the_earlier_checkpoint(saved):
    assert mpiexec(2, "-c", KILLED, saved).returncode != 0
    assert b"half a file" in [file.read_bytes() for file in shard_files(saved)]
    assert_loads(2, saved, WHOLES)
    save_on(1, saved, {"w": W}, by_dim(1, 0))
    assert len(shard_files(saved)) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda c, path: (path, {"step": c.rank}), r"hold different copies of 'step'"),
        (lambda c, path: (path / str(c.rank), {"step": 1}), "all ranks save to one folder"),
        (lambda c, path: (path, {f"x{c.rank}": 1}), "'x0' on rank 0, but not on rank 1"),
    ],
)
def test_ranks_that_disagree_save_nothing(saved, arguments, message):
    before = sorted(saved.rglob("*"))
    with pytest.raises(MismatchError, match=message):
        fakehccl.run(lambda comm: save(*arguments(comm, saved), comm=comm), 2)
    assert sorted(saved.rglob("*")) == before


@pytest.mark.parametrize("format", ["fakehccl", "mindspore"])
def test_every_format_compares_replicas(tmp_path, format):
    def program(comm):
        x = ShardedArray.from_global(comm, np.ones(4), Layout(Mesh((2, 2)), (0,)))
        x.local[1] += comm.rank == 3
        with pytest.raises(MismatchError, match=r"ranks 2 and 3 hold different copies of 'x'"):
            save(tmp_path / "step", {"x": x}, format=format)

    fakehccl.run(program, 4)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("name", "wanted", "error", "message"),
    [
        ("saved", {"maks": None}, CheckpointError, r"no array named 'maks'; .* \['mask'"),
        ("saved", {"w": Layout(Mesh(1), [0])}, LayoutError, "the layout for 'w' does not fit"),
        ("saved", ["w"], TypeError, "must map names to Layouts"),
        ("absent", None, FileNotFoundError, "there is no checkpoint at"),
        (".", None, CheckpointError, "is not a checkpoint, or its first save did not finish"),
    ],
)
def test_bad_requests(saved, name, wanted, error, message):
    with pytest.raises(error, match=message):
        fakehccl.run(load, 1, args=(saved.parent / name, wanted))


def test_the_command_shows_and_verifies(saved, capsys):
    assert main(["checkpoint", "show", str(saved), "--verify"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[4].split() == ["w", "float32", "16x8", "4x1", "512"]
    assert lines[-1] == "4 arrays, 656 bytes, format fakehccl, verified"
    shard_files(saved)[2].unlink()
    assert main(["checkpoint", "show", str(saved), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["arrays"]["half"]["shape"] == [8, 4, 2]
    assert main(["checkpoint", "show", str(saved), "--verify"]) == 2
    assert "rank-00002.safetensors is missing" in capsys.readouterr().err


def test_a_file_with_no_checksums_is_not_called_verified(saved, capsys):
    one = str(saved.parent / "one.safetensors")
    assert main(["checkpoint", "convert", str(saved), one]) == 0
    assert main(["checkpoint", "show", one, "--verify"]) == 0
    assert capsys.readouterr().out.endswith("safetensors, read in full, but 4 had no checksum\n")
    for path, expected in ((one, False), (str(saved), True)):
        assert main(["checkpoint", "show", path, "--verify", "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["arrays"]["w"]["verified"] is expected


def test_the_command_converts(saved, capsys):
    one = saved.parent / "one.safetensors"
    assert main(["checkpoint", "convert", str(saved), str(one)]) == 0
    np.testing.assert_array_equal(load_file(one)["w"], W)
    shutil.rmtree(saved)
    rules = ["--mesh", "2,3", "--layout", "w=S1,S0", "--layout", "[wh]*=S0,R"]
    for source in (one, saved):  # the second time in place
        assert main(["checkpoint", "convert", str(source), str(saved), *rules]) == 0
        assert_loads(2, saved, WHOLES)
    capsys.readouterr()
    main(["checkpoint", "show", str(saved), "--json"])
    arrays = json.loads(capsys.readouterr().out)["arrays"]
    assert (arrays["w"]["grid"], arrays["half"]["grid"]) == ([3, 2], [2, 1, 1])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("out --layout w=S0", "--layout needs --mesh"),
        ("out --mesh 2 --layout v=S0", "match an array's name"),
        ("out --mesh 2 --layout *=S1", "for 'count': the Shard of axis 0 names dim 1"),
        ("out --mesh 2 --layout w=P", "cannot hold a pending sum"),
        ("out --mesh 3 --layout w=S0 --format mindspore", "needs shards of equal size"),
        ("saved --format mindspore", "is not empty"),
        ("out.safetensors --mesh 2", "will hold whole arrays"),
    ],
)
def test_bad_conversions_write_nothing(saved, words, message, capsys, monkeypatch):
    monkeypatch.chdir(saved.parent)
    assert main(["checkpoint", "convert", "saved", *words.split()]) == 2
    assert message in capsys.readouterr().err
    assert list(saved.parent.iterdir()) == [saved]
