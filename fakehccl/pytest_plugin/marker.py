"""The `ranks` marker: one test for each count of ranks and each seed."""

import inspect
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import pytest

from fakehccl.pytest_plugin import options

NAME = "ranks"
HELP = (
    "ranks(*counts, engine=None, chip=None, device=None, waive=()): run the test on each of "
    "these numbers of ranks, emulated or, with --with-mpi, on MPI"
)

_KEYWORDS = ("engine", "chip", "device", "waive")
_SIZE, _SEED = "_fakehccl_size", "_fakehccl_seed"
LAST_SEED = pytest.StashKey[int | None]()
"""The current seed of a unittest test, which runs its seeds in a loop."""


class RankSpec(NamedTuple):
    """How one test is to run."""

    size: int
    seed: int | None
    engine: str
    chip: str | None
    waived: tuple[str, ...]
    """The checks that are switched off."""
    device: str | None = None


def is_marked(item: pytest.Item) -> bool:
    return item.get_closest_marker(NAME) is not None


def undo_skips_by_name(items: list[pytest.Item]) -> None:
    """Run the `ranks` tests that pytest-mpi skips only because a folder or case is named "mpi"."""
    skip = pytest.mark.skip(reason="need --with-mpi option to run").mark
    for item in filter(is_marked, items):
        if skip in item.own_markers and not item.get_closest_marker("mpi"):
            item.own_markers.remove(skip)


@pytest.hookimpl(trylast=True)  # the count and the seed then end the test's id
def parametrize(metafunc: pytest.Metafunc) -> None:
    mark = metafunc.definition.get_closest_marker(NAME)
    has_marked_cases = any(mark.name == NAME for mark in _marks_of_cases(metafunc))
    if mark is None and not has_marked_cases:
        return
    if mark is not None and not has_marked_cases:
        counts = _counts(mark, metafunc.definition.name)
        _vary(metafunc, _SIZE, {n: "1rank" if n == 1 else f"{n}ranks" for n in counts})
    # A test for each seed, and not a loop in one: a replay must start from fresh fixtures.
    if seeds := options.seeds(metafunc.config):
        _vary(metafunc, _SEED, {seed: f"seed{seed}" for seed in seeds})


def _vary(metafunc: pytest.Metafunc, name: str, ids: dict[int, str]) -> None:
    metafunc.fixturenames.append(name)
    metafunc.parametrize(name, list(ids), ids=list(ids.values()))


def _marks_of_cases(metafunc: pytest.Metafunc) -> Iterator[Any]:
    """The marks given as `pytest.param(..., marks=...)`."""
    for mark in metafunc.definition.iter_markers("parametrize"):
        cases = mark.args[1] if len(mark.args) > 1 else mark.kwargs.get("argvalues")
        if isinstance(cases, list | tuple):  # to look into an iterator would use it up
            for case in cases:
                if type(case) is type(pytest.param()):
                    yield from case.marks


def job_of(item: pytest.Item) -> RankSpec | None:
    """None for a test without the marker. A test that cannot run on ranks fails here."""
    mark = item.get_closest_marker(NAME)
    if mark is None:
        return None
    _check_kind(item)
    callspec = getattr(item, "callspec", None)
    params, case_marks = (callspec.params, callspec.marks) if callspec else ({}, [])
    case_mark = next((mark for mark in case_marks if mark.name == NAME), None)
    mark = case_mark or mark
    counts = _counts(mark, item.name)
    if _SIZE in params and case_mark is None:
        counts = [params[_SIZE]]
    if is_unittest_case(item):
        counts = [max(counts)]
    if len(counts) > 1:
        _refuse(
            item.name,
            f"has the counts {counts}, but a marker in pytest.param takes only one",
        )
    device = mark.kwargs.get("device", options.device(item.config))
    return RankSpec(
        size=counts[0],
        seed=seed_of(item),
        engine=_engine(item, device) if (engine := mark.kwargs.get("engine")) is None else engine,
        chip=mark.kwargs.get("chip", options.chip(item.config)),
        waived=(*_waived(mark, item.name), *options.waived(item.config)),
        device=device,
    )


def is_unittest_case(item: pytest.Item) -> bool:
    return hasattr(getattr(item, "cls", None), "defaultTestResult")


def counts_of(item: pytest.Item) -> list[int]:
    return _counts(next(item.iter_markers(NAME)), item.name)


def _engine(item: pytest.Item, device: str | None) -> str:
    from fakehccl.emulation.choice import default_engine

    assert isinstance(item, pytest.Function)
    if device is not None:
        return "process"
    if chosen := item.config.getoption("fakehccl_engine"):
        return str(chosen)
    return "process" if "torch_distributed" in item.fixturenames else default_engine(item.obj)


def _waived(mark: pytest.Mark, test: str) -> tuple[str, ...]:
    from collectives._checks.waivers import as_waived  # the plugin must not load numpy

    try:
        return as_waived(mark.kwargs.get("waive", ()))
    except ValueError as error:
        raise pytest.fail.Exception(f"{test}: the ranks marker {error}", pytrace=False) from None


def seed_of(item: pytest.Item) -> int | None:
    if LAST_SEED in item.stash:
        return item.stash[LAST_SEED]
    # A marker that a hook added after collection came too late to parametrize the test.
    first = next(iter(options.seeds(item.config)), None) if is_marked(item) else None
    seed: int | None = (
        item.callspec.params.get(_SEED, first) if hasattr(item, "callspec") else first
    )
    return seed


def _check_kind(item: pytest.Item) -> None:
    if not isinstance(item, pytest.Function):
        _refuse(item.name, "works on test functions and methods")
    function = getattr(getattr(item.obj, "hypothesis", None), "inner_test", item.obj)
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        _refuse(item.name, "cannot run an async test; call asyncio.run inside a plain one")


def _counts(mark: pytest.Mark, test: str) -> list[int]:
    for keyword in mark.kwargs:
        if keyword not in _KEYWORDS:
            _refuse(
                test,
                f"has no option {keyword!r}; it takes counts, engine=, chip=, device= and waive=",
            )
    if not mark.args:
        _refuse(test, "needs at least one count, as in @pytest.mark.ranks(2, 4)")
    for count in mark.args:
        if isinstance(count, bool) or not hasattr(count, "__index__") or count < 1:
            _refuse(test, f"was given {count!r}; list whole numbers from 1, as in ranks(2, 4)")
    return list(dict.fromkeys(map(operator.index, mark.args)))


def _refuse(test: str, problem: str) -> NoReturn:
    pytest.fail(f"{test}: the ranks marker {problem}", pytrace=False)
