"""Adds text to a failed test's report."""

import pytest


def add_section(report: pytest.TestReport, title: str, text: str) -> None:
    """Append to a failure's own text, which JUnit files and `--show-capture=no` keep."""
    if add := getattr(report.longrepr, "addsection", None):
        add(title, text)
    else:
        report.longrepr = f"{report.longrepr}\n{title}: {text}"
