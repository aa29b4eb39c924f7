"""The hooks that put ranks in place of pytest's one call of a test function."""

from collections.abc import Generator
from typing import Any

import pytest

from fakehccl.compute_threads import one_compute_thread
from fakehccl.pytest_plugin import emulated
from fakehccl.pytest_plugin.body import Body
from fakehccl.pytest_plugin.fixtures import PerRank
from fakehccl.pytest_plugin.marker import job_of

__tracebackhide__ = True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    if job_of(item) is not None:
        with one_compute_thread():  # a fixture's arithmetic must give the same bits too
            return (yield)
    yield
    for name, value in getattr(item, "funcargs", {}).items():
        if isinstance(value, PerRank):
            pytest.fail(
                f"{item.name} uses the fixture {name!r}, which needs a number of ranks; "
                "add @pytest.mark.ranks(2), or whichever counts you want",
                pytrace=False,
            )
    return None


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(
    fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
) -> Generator[None, object, object]:
    """Put off a fixture that depends on `comm` until there are ranks to run it."""
    name, fixture = fixturedef.argname, fixturedef.func
    if not any(isinstance(request.getfixturevalue(arg), PerRank) for arg in fixturedef.argnames):
        return (yield)

    def put_off(**kwargs: Any) -> PerRank:
        if fixturedef.scope != "function":
            pytest.fail(
                f"the fixture {name!r} has scope={fixturedef.scope!r} but depends on a rank's "
                "communicator, which lasts for one test; remove its scope",
                pytrace=False,
            )
        return PerRank(name, lambda scope: scope.set_up(name, fixture, kwargs))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fixturedef, "func", put_off)
        return (yield)


@pytest.hookimpl(wrapper=True, trylast=True)  # inside --trace, which must start on a rank
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Generator[None, object, object]:
    job = job_of(pyfuncitem)
    if job is None:
        return (yield)
    function = pyfuncitem.obj
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            pyfuncitem, "obj", lambda **kw: emulated.run(job, Body(pyfuncitem, function, (), kw))
        )
        return (yield)
