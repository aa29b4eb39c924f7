"""What would run on torch's own connections is refused."""

import pytest
from torch.distributed import rpc
from torch.distributed.rpc import init_rpc

import fakehccl
from collectives import UnsupportedError
from tests.support.launcher import fakehccl_run

pytestmark = pytest.mark.torch


@pytest.mark.parametrize("engine", ["thread", "process"])
@pytest.mark.parametrize("size", [1, None], ids=["static", "dynamic"])
def test_rpc_is_refused(engine, size, tmp_path):
    def program(comm):
        options = rpc.TensorPipeRpcBackendOptions(
            init_method=f"file://{tmp_path}/store", _transports=["shm"], _channels=["basic"]
        )
        init_rpc("worker", rank=0, world_size=size, rpc_backend_options=options)

    before = rpc.dist
    with pytest.raises(UnsupportedError, match=r"rpc\.init_rpc is not served.*under torchrun"):
        fakehccl.run(program, 1, engine=engine)
    assert not any(tmp_path.iterdir())
    assert rpc.dist is before


STARTS_PROCESSES = """
import multiprocessing, os

def work(method):
    import torch.distributed as dist  # the script itself has not imported torch yet

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    for way in ({"init_method": f"file://{os.getcwd()}/store"}, {"store": dist.HashStore()}):
        try:
            dist.init_process_group("gloo", rank=0, world_size=1, **way)
        except Exception as error:
            print(method, type(error).__name__, error, flush=True)

if __name__ == "__main__":
    for method in ("spawn", "forkserver", "fork"):
        if method == "fork":
            import torch.utils.data
        process = multiprocessing.get_context(method).Process(target=work, args=(method,))
        process.start()
        process.join()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print("pool", pool.map(abs, [-1, -2]))
    loader = torch.utils.data.DataLoader([3, 4], 2, num_workers=1, multiprocessing_context="spawn")
    print("loader", *[batch.tolist() for batch in loader])
"""


@pytest.mark.starts_processes
def test_a_scripts_own_processes_may_work_but_form_no_group(tmp_path):
    (tmp_path / "job.py").write_text(STARTS_PROCESSES)
    done = fakehccl_run("job.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    *refusals, pool, loader = done.stdout.splitlines()
    assert [line.split()[:3] for line in refusals] == [
        [method, "UnsupportedError", "init_process_group"]
        for method in ("spawn", "forkserver", "fork")
        for _ in range(2)
    ]
    assert all("start the ranks with torch.multiprocessing.spawn" in line for line in refusals)
    assert (pool, loader) == ("pool [1, 2]", "loader [3, 4]")
