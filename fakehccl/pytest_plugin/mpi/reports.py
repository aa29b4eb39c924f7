"""Makes one report of the processes' reports on a phase of a test."""

from typing import Any, Literal, NamedTuple

import pytest

from collectives._diagnostics.format import format_error
from fakehccl.pytest_plugin.blame import Blame, blame_for, describe_others
from fakehccl.pytest_plugin.tracebacks import add_section


class Outcome(NamedTuple):
    """The part of one process's report that travels."""

    word: Literal["passed", "failed", "skipped"]
    blame: Blame
    summary: str
    longrepr: Any
    wasxfail: str | None
    sections: list[tuple[str, str]]

    @classmethod
    def of(cls, report: pytest.TestReport, call: pytest.CallInfo[None]) -> "Outcome":
        error = None if call.excinfo is None else call.excinfo.value
        longrepr = report.longrepr
        if hasattr(longrepr, "toterminal") and not hasattr(longrepr, "reprcrash"):
            longrepr = str(longrepr)  # some plugin's own class, which may not pickle
        return cls(
            report.outcome,
            blame_for(error),
            "" if error is None else format_error(error),
            longrepr,
            getattr(report, "wasxfail", None),
            report.sections,
        )

    @property
    def is_skip(self) -> bool:
        return self.word == "skipped" and self.wasxfail is None


def merge(report: pytest.TestReport, outcomes: list[Outcome], ranks: int | None) -> None:
    """Rewrite `report` as the verdict of all. `ranks` is the marker's count, if there is one."""

    def weight(rank: int) -> tuple[int, bool]:
        outcome = outcomes[rank]
        # As under pytest-mpi alone, some processes may skip an unmarked test that others run.
        sits_out = ranks is None and outcome.is_skip
        return -1 if sits_out else outcome.blame, outcome.word == "failed"

    culprit = max(range(len(outcomes)), key=weight)
    chosen = outcomes[culprit]
    report.outcome, report.longrepr = chosen.word, chosen.longrepr
    vars(report).pop("wasxfail", None)
    if chosen.wasxfail is not None:
        report.wasxfail = chosen.wasxfail
    report.sections = [
        (f"{title} (rank {rank})", text)
        for rank, outcome in enumerate(outcomes)
        for title, text in outcome.sections
    ]
    if report.failed and chosen.blame != Blame.NONE:
        # Fixtures run on every process, even those that the test leaves idle.
        size = ranks if ranks is not None and report.when == "call" else len(outcomes)
        others = {
            rank: outcome.summary
            for rank, outcome in enumerate(outcomes)
            if rank != culprit and outcome.blame == Blame.OWN
        }
        text = f"Raised on rank {culprit} of {size}.\n{describe_others(others, chosen.summary)}"
        add_section(report, "MPI", text.strip())
