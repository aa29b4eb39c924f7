"""Carries coverage.py's measurement into process ranks, and their lines back out."""

import sys
from typing import Any

_OPTIONS = (
    *("branch", "concurrency", "cover_pylib", "include", "omit", "plugins", "relative_files"),
    *("source", "source_pkgs", "timid"),
)

Options = dict[str, Any]


def current_options() -> Options | None:
    """How this process is being measured, if it is."""
    measuring = _current()
    if measuring is None:
        return None
    return {name: measuring.get_option(f"run:{name}") for name in _OPTIONS}


class RankCoverage:
    """A rank's own, in memory: processes must not write to one data file."""

    def __init__(self, options: Options) -> None:
        if (inherited := _current()) is not None:
            inherited.stop()
        module = __import__("coverage")
        self._coverage = module.Coverage(data_file=None, config_file=False)
        for name, value in options.items():
            self._coverage.set_option(f"run:{name}", value)
        # What one rank has not imported, another process of the run may have.
        quiet = ["no-data-collected", "module-not-imported", "module-not-measured"]
        self._coverage.set_option("run:disable_warnings", [*quiet, "already-imported"])
        self._coverage.start()

    def finish(self) -> bytes:
        self._coverage.stop()
        return bytes(self._coverage.get_data().dumps())


def merge(rank: int | None, dump: bytes) -> None:
    """Add a rank's lines to those of this process."""
    measuring, lines = _current(), sys.modules["coverage"].CoverageData(no_disk=True)
    lines.loads(dump)
    # Asking for the data checks it as if the run were over, and would warn of what is missing.
    disabled = measuring.get_option("run:disable_warnings")
    disabled += {"no-data-collected", "module-not-imported"} - set(disabled)
    measuring.get_data().update(lines)


def _current() -> Any:
    module = sys.modules.get("coverage")
    return module.Coverage.current() if hasattr(module, "Coverage") and module else None
