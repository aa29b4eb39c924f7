"""The names of the checks that a user can switch off, and the text that says how."""

import os
from collections.abc import Iterable

CHECKS = (
    "buffering",
    "buffers",
    "contiguous",
    "files",
    "globals",
    "groups",
    "rank-table",
    "requests",
    "shapes",
    "streams",
    "tags",
)

VARIABLE = "COLLECTIVES_WAIVE"
"""For a process that none of our runners has started, such as one under a plain mpiexec."""

Waive = str | Iterable[str]


def as_waived(given: Waive) -> tuple[str, ...]:
    """Check what a user has passed as `waive`: names in a list, or with commas between them."""
    texts = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    names = [name.strip() for text in texts for name in str(text).split(",")]
    for name in filter(None, names):
        if name not in CHECKS:
            raise ValueError(
                f"cannot waive {name!r}; the checks are {', '.join(map(repr, CHECKS))}"
            )
    return tuple(sorted(set(filter(None, names))))


def waived_by_variable() -> tuple[str, ...]:
    try:
        return as_waived(os.environ.get(VARIABLE, ""))
    except ValueError as error:
        raise ValueError(f"{VARIABLE} {error}") from None


def how_to_waive(check: str) -> str:
    """The last line of a check's error."""
    assert check in CHECKS
    return (
        f"To allow this, pass --waive {check} to `fakehccl run`, or "
        f'waive="{check}" to the ranks marker or the function that runs the ranks. '
        f"With none of those, set {VARIABLE}={check}."
    )
