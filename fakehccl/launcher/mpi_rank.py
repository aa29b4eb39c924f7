"""What mpiexec starts for each rank of `fakehccl run --backend mpi`."""

import base64
import bdb
import faulthandler
import os
import pickle
import signal
import socket
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import collectives
from collectives._trace.journal import Journal
from collectives.errors import UnsupportedError
from collectives.mpi.world import check_jobs, end_jobs, load
from collectives.registry import AmbientWorld, ambient_world, find_factory
from fakehccl.hccl.cluster import Cluster
from fakehccl.hccl.rank_table import Device, RankTable
from fakehccl.hccl.state import on_cluster
from fakehccl.jobs import protocol
from fakehccl.jobs.console import text_input
from fakehccl.jobs.environment import LOOPBACK, free_port, job_variables
from fakehccl.jobs.outcome import Failure
from fakehccl.jobs.protocol import Stream
from fakehccl.launcher.frameworks import serving_frameworks
from fakehccl.launcher.keeper import UNWIND, fork_under_keeper
from fakehccl.launcher.launch import Launch
from fakehccl.launcher.options import Options

__tracebackhide__ = True

_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")


class Orders(NamedTuple):
    """From the launcher to every rank."""

    options: Options
    host: str
    folder: str
    """The launcher's scratch folder, on that host."""


def main() -> None:
    orders: Orders = pickle.loads(base64.b64decode(sys.argv[1]))
    rank = int(next((os.environ[name] for name in _RANK_VARIABLES if name in os.environ), 0))
    pipes = fork_under_keeper(rank, orders.options.script)
    faulthandler.enable()
    signal.signal(UNWIND, signal.default_int_handler)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    launch = MpiLaunch(orders, rank, pipes)
    try:
        launch.run()
    except KeyboardInterrupt:
        os._exit(128 + signal.SIGINT)  # MPI would wait for the others to finalize
    signal.signal(UNWIND, signal.SIG_DFL)  # nothing is left to unwind


class MpiLaunch(Launch):
    def __init__(self, orders: Orders, rank: int, pipes: dict[Stream, int]) -> None:
        super().__init__(orders.options)
        self._orders, self._rank, self._pipes = orders, rank, pipes
        self._is_beside_launcher = socket.gethostname() == orders.host
        self._has_failed = False
        sys.stdin = text_input(sys.stdin, self._read_input)

    def say(self, text: str) -> None:
        self.tell(Stream.REQUESTS, "say", text)

    def tell(self, stream: Stream, kind: str, *details: Any) -> None:
        """Send the launcher a message, which `MpiJob._hear` acts on."""
        with open(self._pipes[stream], "wb", closefd=False) as pipe:
            pipe.write(protocol.message(kind, *details))

    def run(self) -> None:
        with ExitStack() as stack:
            try:
                cluster = self._join_job(stack)
            except (UnsupportedError, ValueError, OSError) as error:
                self.tell(Stream.REQUESTS, "refused", str(error))
                os._exit(1)
            journal = Journal(partial(self.tell, Stream.REQUESTS, "called"))
            watchers = () if self.options.trace_file is None else (journal,)
            ambient_world.set(AmbientWorld("mpi", find_factory("mpi"), watchers))
            stack.enter_context(on_cluster(cluster))
            stack.enter_context(serving_frameworks(self))
            try:
                self.run_rank(self._rank, self.options.script.run, self._on_error)
                self._check_for_leaks()
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                self._on_error(error)
            else:
                self.tell(Stream.RESULT, "returned")

    def _join_job(self, stack: ExitStack) -> Cluster:
        """Open the world, even for a script that never will: its failure must reach the others."""
        options, world = self.options, load().COMM_WORLD
        if world.size != options.size:
            raise ValueError(
                f"mpiexec started {world.size} ranks, not {options.size}; "
                "give the number with -n, and not in --mpiexec-args"
            )
        collectives.init("mpi", timeout=None)
        hosts, ports = zip(*world.allgather((socket.gethostname(), free_port())), strict=True)
        is_one_host = len(set(hosts)) == 1
        with warnings.catch_warnings(action="ignore"):  # the launcher has shown them
            table = options.table_file or (None if is_one_host else _table_of(hosts))
            cluster = Cluster.describe(options.size, table, options.chip)
        table_file = options.table_file
        if table_file is None:
            parent = self._orders.folder if self._is_beside_launcher else None
            folder = stack.enter_context(tempfile.TemporaryDirectory("", "fakehccl-", parent))
            cluster.table.save(table_file := os.path.join(folder, "rank_table.json"))
        master = (LOOPBACK if is_one_host else hosts[0], ports[0])
        os.environ.update(job_variables(self._rank, cluster, table_file, master))
        return cluster

    def _check_for_leaks(self) -> None:
        check_jobs()

    def _on_error(self, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt) or self._has_failed:
            return
        self._has_failed = True
        if isinstance(error, bdb.BdbQuit):
            self.tell(Stream.REQUESTS, "quit")
            raise KeyboardInterrupt
        end_jobs(error)
        with suppress(AttributeError, ValueError):
            sys.stdout.flush()
        self.tell(Stream.RESULT, "failed", *Failure.of(self._rank, error))

    def _read_input(self, size: int) -> bytes:
        """The launcher keeps its input, so that a debugger on any rank can ask for a line."""
        if not self._is_beside_launcher:
            raise OSError(f"only ranks on the launcher's host, {self._orders.host}, can read input")
        fifo = input_fifo(self._orders.folder, self._rank)
        with suppress(FileExistsError):
            os.mkfifo(fifo)
        sys.stdout.flush()
        self.tell(Stream.REQUESTS, "input", size)
        return fifo.read_bytes()


def input_fifo(folder: str, rank: int) -> Path:
    return Path(folder, f"input-{rank}")


def program(orders: Orders) -> list[str]:
    """The command of each rank. Orders are one opaque word, as mpiexec gives `:` a meaning."""
    word = base64.b64encode(pickle.dumps(orders)).decode()
    return [sys.executable, "-P", "-c", f"from {__name__} import main; main()", word]


def _table_of(hosts: tuple[str, ...]) -> RankTable:
    """Each host is a server."""
    counts: Counter[str] = Counter()
    devices = []
    for host in hosts:
        devices.append(Device(host, counts[host]))
        counts[host] += 1
    return RankTable(devices)
