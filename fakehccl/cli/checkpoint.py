"""`fakehccl checkpoint`: show a checkpoint, or convert it."""

import argparse
import json
import math
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from collectives._diagnostics.format import format_columns
from collectives.sharding import Layout, LayoutError, Mesh
from collectives.sharding.checkpoint.formats import WRITERS, convert, read_contents, write_one_file
from collectives.sharding.checkpoint.mindspore.strategy import read_strategy
from collectives.sharding.checkpoint.stored import Contents, StoredArray
from collectives.sharding.checkpoint.writer import ArrayEntry
from fakehccl.cli.output import check_output
from fakehccl.cli.plan import parse_layout, parse_numbers

_MOST_RANKS = 2**16

_EPILOG = """\
A layout is written as for `fakehccl plan`: a word for each mesh axis, such as R,S1, or a tensor
map, such as [-1,0]. An array takes the first --layout whose pattern matches its name, and is whole
if none does.

examples:
  fakehccl checkpoint convert step-100 model.safetensors
  fakehccl checkpoint convert step-100 for-8 --mesh 2,4 --layout '*.up=R,S1' --format mindspore"""


def add_parser(subparsers: Any) -> None:
    """Add this subcommand."""
    parser = subparsers.add_parser(
        "checkpoint",
        help="show a checkpoint, or convert it",
        description="Read a checkpoint of fakehccl, MindSpore or PyTorch, or one file of arrays.",
    )
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    show = actions.add_parser("show", help="list the arrays")
    change = actions.add_parser(
        "convert", help="write it in another layout, or as one file", epilog=_EPILOG
    )
    for each, handler in ((show, _show), (change, _convert)):
        each.add_argument("source", type=Path, help="the checkpoint")
        each.add_argument("--strategy", type=Path, metavar="FILE", help="MindSpore's strategy file")
        each.set_defaults(handler=handler)
    show.add_argument(
        "--verify", action="store_true", help="read all of it, and verify its checksums"
    )
    show.add_argument("--json", action="store_true", help="print JSON, for scripts")
    add = change.add_argument
    add("target", type=Path, help="a folder, or a file whose name ends in .safetensors")
    add("--format", choices=tuple(WRITERS), help="of the folder (default: fakehccl)")
    add("--mesh", type=parse_numbers, help="the mesh's shape, such as 2,4 (default: 1)")
    add(
        "--layout",
        action="append",
        default=[],
        metavar="PATTERN=LAYOUT",
        help="how to cut the arrays whose names match; may be repeated",
    )
    add("--like", type=Path, metavar="FILE", help="take the layouts from a MindSpore strategy file")


def _show(args: argparse.Namespace) -> int:
    contents = read_contents(args.source, args.strategy)
    arrays = {name: _describe(x) for name, x in contents.arrays.items()}
    if args.verify:
        for name, x in contents.arrays.items():
            arrays[name]["verified"] = x.verify()
    if args.json:
        print(
            json.dumps({"format": contents.format, "arrays": arrays, "skipped": contents.skipped})
        )
        return 0
    rows = [
        (_printable(name), x["dtype"], _lengths(x["shape"]), _lengths(x["grid"]), f"{x['bytes']:,}")
        for name, x in arrays.items()
    ]
    print(format_columns([("name", "dtype", "shape", "cut in", "bytes"), *rows], numeric=[4]))
    _print_skipped(contents)
    total = sum(x["bytes"] for x in arrays.values())
    verdict = ""
    if args.verify:
        unchecked = sum(not x["verified"] for x in arrays.values())
        verdict = f", read in full, but {unchecked} had no checksum" if unchecked else ", verified"
    print(f"\n{_arrays(contents)}, {total:,} bytes, format {contents.format}{verdict}")
    return 0


def _convert(args: argparse.Namespace) -> int:
    contents = read_contents(args.source, args.strategy)
    if args.target.suffix == ".safetensors":
        if args.format or args.mesh or args.layout or args.like:
            raise ValueError(
                f"{args.target} will hold whole arrays, so it takes no --format, --mesh, --layout "
                "or --like; to cut them, name a folder"
            )
        check_output("the target", str(args.target))
        write_one_file(contents, args.target)
    else:
        layouts = _like(args, contents) if args.like else _matched(args, contents)
        size = 1 + max((max(each.mesh.ranks) for each in layouts.values()), default=0)
        entries = {
            name: ArrayEntry(x.shape, x.dtype, layouts[name]) for name, x in contents.arrays.items()
        }
        convert(contents, WRITERS[args.format or "fakehccl"](args.target, entries, size))
    _print_skipped(contents)
    print(f"wrote {_arrays(contents)} to {args.target}")
    return 0


def _matched(args: argparse.Namespace, contents: Contents) -> dict[str, Layout]:
    if args.layout and args.mesh is None:
        raise ValueError("--layout needs --mesh, such as --mesh 2,4")
    mesh = Mesh(args.mesh or 1)
    if mesh.size > _MOST_RANKS:
        raise ValueError(f"--mesh has {mesh.size:,} ranks; the limit is {_MOST_RANKS:,}")
    layouts: dict[str, Layout] = {}
    for rule in args.layout:
        # A layout may have a "=" too, as in Shard(dim=0).
        pattern, _, text = rule.partition("=")
        names = [n for n in contents.arrays if n == pattern or fnmatchcase(n, pattern)]
        if not text or not names:
            raise ValueError(f"--layout {rule} must be PATTERN=LAYOUT, and match an array's name")
        for name in (name for name in names if name not in layouts):
            shape = contents.arrays[name].shape
            try:
                layouts[name] = parse_layout(text, mesh, len(shape))
                layouts[name]._fit(shape)
                if layouts[name].partial:
                    raise LayoutError("a checkpoint cannot hold a pending sum; write R")
            except LayoutError as error:
                raise LayoutError(f"--layout {rule}, for {name!r}: {error}") from None
    return _with_the_rest_whole(layouts, contents, mesh)


def _like(args: argparse.Namespace, contents: Contents) -> dict[str, Layout]:
    if args.mesh or args.layout:
        raise ValueError("--like gives the meshes and the layouts; leave out --mesh and --layout")
    layouts = {}
    for name, strategy in read_strategy(args.like).items():
        if name in contents.arrays:
            try:
                layouts[name] = strategy.layout(len(contents.arrays[name].shape))
                layouts[name]._fit(contents.arrays[name].shape)
            except ValueError as error:
                raise ValueError(f"--like {args.like} does not fit {name!r}: {error}") from None
    if not layouts:
        raise ValueError(f"--like {args.like} names none of the arrays of {args.source}")
    return _with_the_rest_whole(layouts, contents, Mesh(next(iter(layouts.values())).mesh.size))


def _with_the_rest_whole(
    layouts: dict[str, Layout], contents: Contents, mesh: Mesh
) -> dict[str, Layout]:
    return {n: Layout(mesh, [None] * len(x.shape)) for n, x in contents.arrays.items()} | layouts


def _describe(x: StoredArray) -> dict[str, Any]:
    return {
        "dtype": x.dtype.name,
        "shape": x.shape,
        "grid": [len({each.box[dim].start for each in x.shards}) for dim in range(len(x.shape))],
        "bytes": math.prod(x.shape) * x.dtype.itemsize,
        "files": sorted({str(each.file) for each in x.shards}),
    }


def _print_skipped(contents: Contents) -> None:
    for name, reason in contents.skipped.items():
        print(f"left out {name!r}: {_printable(reason)}")


def _arrays(contents: Contents) -> str:
    return f"{len(contents.arrays)} array{'s' * (len(contents.arrays) != 1)}"


def _lengths(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "-"


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)
