"""The `ranks` marker on a method of a `unittest.TestCase`.

pytest cannot parametrize such a method, so its counts and seeds run one after another as one test.
Each rank runs `setUp`, the method, `tearDown` and the cleanups on its own copy of the instance.
"""

from __future__ import annotations

import unittest
from collections.abc import Callable
from typing import Any

import pytest

from fakehccl.pytest_plugin import marker, options
from fakehccl.pytest_plugin.body import Body
from fakehccl.pytest_plugin.fixtures import PerRank

__tracebackhide__ = True


def run_on_ranks(
    item: pytest.Function, job: marker.RankSpec, make_runner: Callable[[pytest.Function, Any], Any]
) -> None:
    per_rank = [value for value in item.funcargs.values() if isinstance(value, PerRank)]
    body = Body(_run_case, (item.instance,), {}, item.instance, per_rank)
    for size in marker.counts_of(item):
        for seed in options.seeds(item.config) or [job.seed]:
            item.stash[marker.LAST_SEED] = seed
            make_runner(item, job._replace(size=size, seed=seed)).run(body)


def _run_case(case: unittest.TestCase) -> None:
    result = _FirstProblem()
    vars(case)["_cleanups"] = []
    case.run(result)
    if result.problem is not None:
        raise result.problem


class _FirstProblem(unittest.TestResult):
    problem: BaseException | None = None

    def _note(self, problem: BaseException) -> None:
        self.problem = self.problem or problem

    def addError(self, test: object, err: Any) -> None:
        self._note(err[1])

    def addFailure(self, test: object, err: Any) -> None:
        self._note(err[1])

    def addSubTest(self, test: object, subtest: object, err: Any) -> None:
        if err is not None:
            self._note(err[1])

    def addSkip(self, test: object, reason: str) -> None:
        self._note(pytest.skip.Exception(reason))

    def addExpectedFailure(self, test: object, err: Any) -> None:
        self._note(pytest.xfail.Exception("expected failure"))

    def addUnexpectedSuccess(self, test: object) -> None:
        self._note(pytest.fail.Exception("Unexpected success", pytrace=False))
