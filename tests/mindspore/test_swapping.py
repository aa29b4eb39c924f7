import inspect
import sys

import mindspore as ms
import pytest
from mindspore import communication
from mindspore.communication import _comm_helper

import fakehccl
from collectives import UnsupportedError
from fakehccl.adapters.mindspore import swap_in
from tests.support.launcher import on_both_backends, run

pytestmark = pytest.mark.mindspore


def snapshot():
    """Every attribute of MindSpore's modules, and of the classes in them."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name.startswith(("mindspore", "hccl_test")):
            for key, value in vars(module).items():
                found[name, key] = value
                if inspect.isclass(value):
                    found |= {(name, key, inner): v for inner, v in vars(value).items()}
    return found


def changes(before):
    after = snapshot()
    return [key for key in before | after if before.get(key, key) is not after.get(key, key)]


def test_leaving_restores_everything_even_after_an_error():
    swap_in().close()  # imports what it patches
    before = snapshot()

    def use_and_fail():
        with swap_in():
            communication.init("mccl")
            assert changes(before)
            raise KeyError

    with pytest.raises(KeyError):
        use_and_fail()
    assert changes(before) == []


def test_each_rank_may_swap_in_for_itself():
    def program(comm):
        with swap_in():
            return ms.ops.AllReduce()(ms.Tensor([communication.get_rank()])).item()

    assert fakehccl.run(program, 3) == [3, 3, 3]
    assert not communication.GlobalComm.INITED


def test_another_mindspore_is_refused_and_left_as_it_was(monkeypatch):
    swap_in().close()
    monkeypatch.delattr(_comm_helper._ExistingGroup, "GROUP_RANKS")
    before = snapshot()
    with pytest.raises(UnsupportedError, match=r"made for MindSpore 2\.10.*GROUP_RANKS"):
        swap_in()
    assert changes(before) == []


SCRIPT = """
import mindspore as ms
from hccl_test.manage.api import Hccl
from mindspore.communication import create_group, get_rank, init
from mindspore.communication.management import get_local_rank

init()
rank = get_rank()
create_group("column", [rank % 2, rank % 2 + 2])
total = ms.ops.AllReduce(group="column")(ms.Tensor([rank + 1.0]))
with open(f"{rank}.txt", "w") as file:
    print(Hccl().rank_id, get_local_rank(), total.item(), file=file)
"""


@on_both_backends
def test_the_launcher_swaps_us_in(backend, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    fakehccl.RankTable.make(2, 2).save(tmp_path / "table.json")
    done = run(tmp_path, "--backend", backend, "--rank-table", "table.json", "train.py")
    assert done.returncode == 0, done.stdout + done.stderr
    lines = [(tmp_path / f"{rank}.txt").read_text() for rank in range(4)]
    assert lines == ["0 0 4.0\n", "1 1 6.0\n", "2 0 4.0\n", "3 1 6.0\n"]
