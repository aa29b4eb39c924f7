"""The command line and the configuration file."""

import argparse
from contextlib import suppress
from functools import partial

import pytest

from fakehccl.adapters.registry import check_device

_SETTINGS = {
    "fakehccl_chip": "refuse the dtypes, ops and groups that this Ascend chip refuses",
    "fakehccl_device": "pretend to have devices of this kind, cuda or npu, and run them on the CPU",
    "fakehccl_mpi_grace": "seconds that a failed MPI process waits for the rest before it ends "
    "the job (default: 60)",
}
_SEARCHES = pytest.StashKey[list[str]]()
_MPI_OPTIONS = ("with_mpi", "only_mpi")


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("fakehccl", "tests on several ranks")
    group.addoption(
        "--schedules",
        dest="fakehccl_schedules",
        type=_count,
        metavar="K",
        help="run each emulated `ranks` test under K seeds, each a different order of ranks",
    )
    group.addoption(
        "--fakehccl-seed",
        type=int,
        metavar="S",
        help="run each emulated `ranks` test under seed S; with --schedules, start from S",
    )
    group.addoption(
        "--fakehccl-engine",
        choices=["thread", "greenlet", "process"],
        help="how to run emulated ranks, in `ranks` tests whose marker has no engine=",
    )
    group.addoption(
        "--emulate-mpi",
        type=partial(_count, what="ranks"),
        metavar="N",
        help="run the whole session on N emulated ranks, as `mpiexec -n N pytest --with-mpi` would",
    )
    group.addoption(
        "--explore",
        dest="fakehccl_explore",
        action="store_true",
        help="run each emulated test once for each order in which its messages can match",
    )
    group.addoption(
        "--explore-runs",
        dest="fakehccl_explore_runs",
        type=partial(_count, what="runs"),
        metavar="K",
        help="like --explore, with at most K runs of each test (default: 1000)",
    )
    group.addoption("--fakehccl-replay", metavar="TOKEN", help="repeat one run of a search")
    group.addoption(
        "--fakehccl-waive",
        action="append",
        default=[],
        metavar="CHECK",
        help="switch a check off, such as buffers, in every test; may be repeated",
    )
    group.addoption("--fakehccl-chip", metavar="CHIP", help=_SETTINGS["fakehccl_chip"])
    group.addoption("--fakehccl-device", metavar="DEVICE", help=_SETTINGS["fakehccl_device"])
    group.addoption(
        "--fakehccl-spawn",
        action="store_true",
        help="emulate the ranks that tests start themselves, as with torch.multiprocessing.spawn",
    )
    for name, text in _SETTINGS.items():
        parser.addini(name, text)


def keep_with_mpi(config: pytest.Config, parser: pytest.Parser, args: list[str]) -> None:
    """Installing mpi-pytest overwrites pytest-mpi's module, which defines `--with-mpi`."""
    given = config.known_args_namespace
    if config.pluginmanager.has_plugin("mpi-pytest") and not hasattr(given, "with_mpi"):
        parser.addoption("--with-mpi", action="store_true", help="run `ranks` tests on MPI")
        given.with_mpi = "--with-mpi" in args
        config.addinivalue_line("markers", "mpi: `ranks` tests have this marker under --with-mpi")


def setting(config: pytest.Config, name: str) -> str:
    """As text. In TOML a user may write a number, and pytest 9 takes only the declared type."""
    try:
        value = config.getini(name)
    except (TypeError, pytest.UsageError):
        config._parser.addini(name, _SETTINGS[name], type="float")
        try:
            value = config.getini(name)
        except TypeError as error:
            raise pytest.UsageError(str(error)) from None
    return str(value).removesuffix(".0")


def _count(text: str, what: str = "seeds") -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of {what}; use 1 or more")
    return int(text)


def check(config: pytest.Config) -> None:
    """Refuse a bad value once, and not in every test."""
    grace(config)
    device(config)
    if config.getoption("fakehccl_waive"):
        waived(config)
    if asked := search(config):
        from fakehccl.search.explorer import Search

        if uses_mpi(config):
            raise pytest.UsageError("a search needs emulated ranks; leave out --with-mpi")
        try:
            Search(*asked, only_buffered=False)
        except ValueError as error:
            raise pytest.UsageError(str(error)) from None
    if (name := chip(config)) is not None:
        from fakehccl.hccl.chips import find_chip

        try:
            find_chip(name)
        except ValueError as error:
            raise pytest.UsageError(str(error)) from None


def uses_mpi(config: pytest.Config) -> bool:
    """Both options are pytest-mpi's, which may be switched off."""
    given = config.known_args_namespace  # filled before the first conftest.py is read
    return not getattr(given, "emulate_mpi", None) and any(
        getattr(given, name, False) or config.getoption(name, False) for name in _MPI_OPTIONS
    )


def seeds(config: pytest.Config) -> range:
    """Empty if ranks are to run in rank order, or on MPI, where we do not schedule them."""
    first, count = config.getoption("fakehccl_seed"), config.getoption("fakehccl_schedules")
    if uses_mpi(config) or (first is None and count is None):
        return range(0)
    return range(first or 0, (first or 0) + (count or 1))


def search(config: pytest.Config) -> tuple[bool | int, str | None] | None:
    """The `explore` and `replay` that were asked for, if any."""
    explore = config.getoption("fakehccl_explore_runs") or config.getoption("fakehccl_explore")
    replay = config.getoption("fakehccl_replay")
    return (explore, replay) if explore or replay is not None else None


def searches(config: pytest.Config) -> list[str]:
    """How each test's search has ended, for the summary."""
    return config.stash.setdefault(_SEARCHES, [])


def chip(config: pytest.Config) -> str | None:
    given = config.known_args_namespace.fakehccl_chip  # filled before any conftest.py is read
    return given or setting(config, "fakehccl_chip") or None


def device(config: pytest.Config) -> str | None:
    given = config.known_args_namespace.fakehccl_device  # filled before any conftest.py is read
    try:
        return check_device(given or setting(config, "fakehccl_device") or None)
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None


def waived(config: pytest.Config) -> tuple[str, ...]:
    """The checks that are switched off for the whole session."""
    from collectives._checks.waivers import as_waived, waived_by_variable  # these load numpy

    try:
        return as_waived([*config.known_args_namespace.fakehccl_waive, *waived_by_variable()])
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None


def grace(config: pytest.Config) -> float:
    text = setting(config, "fakehccl_mpi_grace") or "60"
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise pytest.UsageError(f"fakehccl_mpi_grace={text!r} is not a number of seconds above 0")
