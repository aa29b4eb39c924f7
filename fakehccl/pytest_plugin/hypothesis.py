"""Tests that hypothesis drives. It draws each example once, and then every rank runs it."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import FunctionType
from typing import Any

import pytest

from fakehccl.pytest_plugin.body import Body

__tracebackhide__ = True


class Property:
    """A test function under `@given`."""

    def __init__(self, outer: Body) -> None:
        self._outer = outer
        self._handle = outer.function.hypothesis  # type: ignore[attr-defined]
        self._inner: Callable[..., Any] = self._handle.inner_test

    def search(self, run: Callable[[Body], object]) -> None:
        """Let hypothesis look for a failure, with `run` for each example."""

        @functools.wraps(self._inner)
        def on_ranks(*args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            body = dataclasses.replace(self._outer, function=self._inner, args=args, kwargs=kwargs)
            _refuse_lazy_draws(self.drawn(body))
            run(body)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self._handle, "inner_test", on_ranks)
            self._outer.function(**self._outer.kwargs)

    def drawn(self, body: Body) -> dict[str, Any]:
        """The arguments that hypothesis chose, without fixtures and `self`."""
        instance = self._outer.instance
        return {
            name: value
            for name, value in body.kwargs.items()
            if name not in self._outer.kwargs and (instance is None or value is not instance)
        }

    def example(self, drawn: dict[str, Any]) -> Body:
        """The call for an example that another process drew."""
        outer = self._outer
        args = () if outer.instance is None else (outer.instance,)
        return dataclasses.replace(
            outer, function=self._inner, args=args, kwargs=outer.kwargs | drawn
        )


def _refuse_lazy_draws(drawn: dict[str, Any]) -> None:
    from hypothesis.errors import InvalidArgument

    for name, value in drawn.items():
        if _draws_later(value):
            raise InvalidArgument(
                f"{name!r} draws while the test runs, so each rank would get different values; "
                "draw all of the example beforehand, with st.composite"
            )


def _draws_later(value: object) -> bool:
    if isinstance(value, FunctionType):
        # What `st.functions()` gives claims the user's module, but its globals are hypothesis's.
        return str(value.__globals__.get("__name__")).startswith("hypothesis") and any(
            getattr(cell.cell_contents, "__qualname__", "").startswith("FunctionStrategy.")
            for cell in value.__closure__ or ()
        )
    return type(value).__module__.startswith("hypothesis.")


def carry_example() -> Callable[[], AbstractContextManager[object]]:
    """`assume`, `note` and `event` look for the example in a thread-local, which ranks lack."""
    control = sys.modules.get("hypothesis.control")
    if control is None or not control.currently_in_test_context():
        return nullcontext
    return functools.partial(
        control._current_build_context.with_value, control.current_build_context()
    )


def within_an_example(function: Callable[[], None]) -> None:
    """Call `function` once inside a hypothesis example, so `assume` works. It must not raise."""
    from hypothesis import HealthCheck, Phase, Verbosity, given, settings, strategies

    @settings(
        max_examples=1,
        phases=[Phase.generate],
        deadline=None,
        database=None,
        verbosity=Verbosity.quiet,
        suppress_health_check=list(HealthCheck),
    )
    @given(strategies.none())
    def example(_: None) -> None:
        function()

    example()


def is_rejection(error: BaseException) -> bool:
    """Whether `assume` raised it."""
    errors = sys.modules.get("hypothesis.errors")
    return errors is not None and isinstance(error, errors.UnsatisfiedAssumption)
