"""`fakehccl run`: a script on every rank."""

import argparse
import math
import os
import shlex
from functools import partial
from typing import Any, NoReturn

from collectives._checks.waivers import CHECKS, as_waived
from fakehccl.adapters.registry import DEVICES
from fakehccl.cli.output import check_output
from fakehccl.emulation.settings import as_cluster
from fakehccl.hccl.chips import CHIPS, find_chip
from fakehccl.hccl.cluster import as_table
from fakehccl.hccl.rank_table import MAX_RANKS, fill_servers
from fakehccl.launcher.emulated import check_size, run_emulated
from fakehccl.launcher.options import LaunchOptions
from fakehccl.launcher.script import Script
from fakehccl.runtime.backend import NAME

_USAGE = "%(prog)s [-n N] [options] (script.py | -m module) [args ...]"

_DESCRIPTION = """\
Run a script as every rank of a job: emulated, or under mpiexec. Output comes in
whole lines, labelled by rank. The exit status is that of the rank that failed first."""

_EPILOG = """\
examples:
  fakehccl run -n 8 train.py --epochs 2
  fakehccl run -n 8 --backend mpi --timeout 60 -m package.train"""

# torchrun's flags for meeting the launchers of other nodes.
_RENDEZVOUS_FLAGS = (
    "master-addr",
    "master-port",
    "node-rank",
    "rdzv-backend",
    "rdzv-conf",
    "rdzv-endpoint",
    "rdzv-id",
)


def add_parser(subparsers: Any) -> None:
    """Add this subcommand."""
    parser = subparsers.add_parser(
        "run",
        help="run a script on emulated ranks or on MPI",
        usage=_USAGE,
        description=_DESCRIPTION,
        epilog=_EPILOG,
    )
    add = parser.add_argument
    add(
        "-n",
        type=_count,
        dest="size",
        metavar="N",
        help="the number of ranks; without it the script runs once, and "
        "its framework's spawn starts the ranks",
    )
    add(
        "--nproc-per-node",
        "--nproc_per_node",
        type=_count,
        metavar="N",
        help="as torchrun's: the number of ranks on each server",
    )
    add(
        "--nnodes",
        type=partial(_count, what="nodes"),
        metavar="K",
        help="as torchrun's: the number of servers",
    )
    add("--standalone", action="store_true", help="as torchrun's; it changes nothing here")
    for name in _RENDEZVOUS_FLAGS:
        spellings = f"--{name}", f"--{name.replace('-', '_')}"
        add(*spellings, type=_refuse_rendezvous, help=argparse.SUPPRESS)
    add("--device", choices=DEVICES, help="pretend to have such devices, and serve them on the CPU")
    add("--backend", choices=[NAME, "mpi"], default=NAME, help=f"default: {NAME}, which emulates")
    add(
        "--seed",
        type=int,
        metavar="S",
        help="shuffle the order in which emulated ranks run, and seed each rank's generators",
    )
    add(
        "--timeout",
        type=_seconds,
        metavar="S",
        help="end the job after S seconds with status 124, and show where each rank was",
    )
    add("--trace", metavar="F", help="write a timeline for Perfetto, even if the job fails")
    add("--rank-table", metavar="F", help="an HCCL rank table, which sets the size and the servers")
    add("--chip", metavar="C", help=f"refuse what this chip refuses: {', '.join(CHIPS)}")
    add(
        "--waive",
        action="append",
        default=[],
        metavar="CHECK",
        help=f"switch a check off; may be repeated: {', '.join(CHECKS)}",
    )
    add(
        "--mindspore-compiler",
        action="store_true",
        help="compile MindSpore's sharded graphs and make their calls, with no values",
    )
    add(
        "--explore", action="store_true", help="run once for each order in which messages can match"
    )
    add(
        "--explore-runs",
        type=partial(_count, what="runs"),
        metavar="K",
        help="explore, for at most K runs (default: 1000)",
    )
    add("--replay", metavar="TOKEN", help="repeat the run of a search that printed this token")
    add("-m", nargs=argparse.REMAINDER, dest="module", help="a module to run, and its arguments")
    add("script", nargs=argparse.REMAINDER, help="a Python file, and its arguments")
    add = parser.add_argument_group("with --backend mpi").add_argument
    add("--hostfile", metavar="F", help="the hosts to run on, in your MPI's own format")
    add("--mpiexec", metavar="PATH", help="default: the one that goes with mpi4py's library")
    add(
        "--mpiexec-args",
        type=_words,
        action="extend",
        default=[],
        metavar="FLAGS",
        help="further flags, as in --mpiexec-args='--bind-to core'; may be repeated",
    )
    parser.set_defaults(handler=main)


def main(args: argparse.Namespace) -> int:
    """Run the job, and give its exit status."""
    options = _check(args)
    if options.backend == "mpi" and options.size is not None:
        from fakehccl.launcher.mpi.job import run_on_mpi

        return run_on_mpi(options)
    return run_emulated(options)


def _refuse_rendezvous(text: str) -> NoReturn:
    raise argparse.ArgumentTypeError(
        "leave out this flag of torchrun's: one command starts every node's ranks here, and sets "
        "MASTER_ADDR and MASTER_PORT"
    )


def _check(args: argparse.Namespace) -> LaunchOptions:
    script = _script(args)
    table = as_table(args.rank_table, args.chip)
    chip = None if args.chip is None else find_chip(args.chip).name
    size, per_server = _shape(args)
    if per_server is not None and size is not None:
        table = fill_servers(size, per_server)
    waived = as_waived(args.waive)
    if size is not None or table is not None:
        size = as_cluster(size, table, chip, waived).size
    if args.backend == "mpi":
        if size is None and args.hostfile is not None:
            raise ValueError("--hostfile needs the number of ranks; give -n, or --rank-table")
        if args.hostfile is not None and not os.path.isfile(args.hostfile):
            raise ValueError(f"--hostfile {args.hostfile} is not a file; check the path")
    else:
        for name in ("hostfile", "mpiexec", "mpiexec_args"):
            if getattr(args, name):
                raise ValueError(f"--{name.replace('_', '-')} is for MPI; add --backend mpi")
        check_size(size or 1)
    explore = args.explore_runs or args.explore
    if (explore or args.replay is not None) and (size is None or args.backend == "mpi"):
        raise ValueError("--explore and --replay need emulated ranks; give -n, and no --backend")
    if explore and args.trace is not None:
        raise ValueError("a trace shows one run; pass --trace with --replay, not with --explore")
    trace_file = args.trace
    if trace_file is not None:
        trace_file = _check_trace_file(trace_file, args.rank_table, args.hostfile, *args.script[:1])
    return LaunchOptions(
        script=script,
        backend=args.backend,
        size=size,
        seed=args.seed,
        timeout=args.timeout,
        trace_file=trace_file,
        table_file=args.rank_table and os.path.abspath(args.rank_table),
        table=table,
        chip=chip,
        mindspore_compiler=args.mindspore_compiler,
        mpiexec=args.mpiexec,
        hostfile=args.hostfile,
        mpiexec_args=tuple(args.mpiexec_args),
        waived=waived,
        device=args.device,
        per_server=per_server,
        explore=explore,
        replay=args.replay,
    )


def _check_trace_file(path: str, *inputs: str | None) -> str:
    """The absolute path, as a script may change folders. `inputs` must not be written over."""
    check_output("--trace", path)
    taken = {os.path.realpath(name) for name in inputs if name is not None}
    if path.endswith(".py") or os.path.realpath(path) in taken:
        raise ValueError(f"--trace {path} would write over an input; give a name such as run.json")
    return os.path.abspath(path)


def _shape(args: argparse.Namespace) -> tuple[int | None, int | None]:
    """The number of ranks, and how many each server has if torchrun's options give several."""
    if args.nnodes is None and args.nproc_per_node is None:
        return args.size, None
    if args.size is not None or args.rank_table is not None:
        raise ValueError(
            "--nproc-per-node and --nnodes set the ranks and servers; leave out -n and --rank-table"
        )
    servers, per_server = args.nnodes or 1, args.nproc_per_node or 1
    if servers * per_server > MAX_RANKS:
        raise ValueError(f"{servers * per_server:,} ranks are too many; the most is {MAX_RANKS:,}")
    return servers * per_server, per_server if servers > 1 else None


def _script(args: argparse.Namespace) -> Script:
    if args.module:  # argparse hands whatever follows a `--` to the positional
        return Script.from_module(args.module[0], [*args.module[1:], *args.script])
    words = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not words:
        raise ValueError("nothing to run; give a script, or -m and a module")
    return Script.from_file(words[0], words[1:])


def _count(text: str, what: str = "ranks") -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a number of {what}, 1 or more, not {text!r}")
    return int(text)


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(f"expected seconds above 0, such as 60, not {text!r}")
    return seconds


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"cannot split {text!r} into flags: {error}") from None
