"""The parts that error messages are made of: lists of ranks, and tables of what they did."""

from collections.abc import Container, Iterable, Sequence
from typing import Any

import numpy as np

from collectives._diagnostics.callsite import Site, format_site, source_text

MOST_ROWS = 16
_MOST_RUNS = 8
_MOST_NUMBERS = 12
_LONGEST_TEXT = 100

Row = tuple[str, Site]
"""What a rank did, and where."""


def format_ranks(ranks: Iterable[int]) -> str:
    """`rank 5` or `ranks 0-2, 4-7`. A long list is cut short and counted."""
    ordered = sorted(set(ranks))
    if len(ordered) < 2:
        return f"rank {ordered[0]}" if ordered else "no rank"
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    texts = [f"{first}-{last}" if last > first else str(first) for first, last in runs]
    if len(texts) > _MOST_RUNS:
        texts[_MOST_RUNS - 2 :] = ["...", f"{texts[-1]} ({len(ordered):,} in all)"]
    return "ranks " + ", ".join(texts)


def format_numbers(numbers: Sequence[int]) -> str:
    texts = [str(number) for number in numbers[:_MOST_NUMBERS]]
    if len(numbers) > _MOST_NUMBERS:
        texts.append(f"... {len(numbers):,} in all")
    return f"[{', '.join(texts)}]"


def format_array(shape: Sequence[int], dtype: np.dtype[Any] | None) -> str:
    """`float32[4, 16]`."""
    return f"{dtype}[{', '.join(map(str, shape))}]"


def format_error(error: BaseException) -> str:
    """An exception's type and the first line of its message."""
    try:
        first_line = str(error).strip().partition("\n")[0]
    except Exception:
        first_line = "<exception str() failed>"
    return shorten(f"{type(error).__name__}: {first_line}".removesuffix(": "), 2 * _LONGEST_TEXT)


def add_note(error: BaseException, note: str) -> None:
    """`error.add_note`, which a frozen dataclass would refuse."""
    vars(error)["__notes__"] = [*vars(error).get("__notes__", ()), note]


def join_words(words: Sequence[str]) -> str:
    """`a, b and c`."""
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def shorten(text: str, length: int = _LONGEST_TEXT) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def format_columns(rows: Sequence[Sequence[str]], numeric: Container[int] = ()) -> str:
    """Rows in columns as wide as their widest cell. The `numeric` ones are flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(
            cell.rjust(width) if column in numeric else cell.ljust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)


def group_rows(rows: Iterable[tuple[int, Row]]) -> dict[Row, list[int]]:
    """For each distinct row, the ranks that have it."""
    groups: dict[Row, list[int]] = {}
    for rank, row in rows:
        groups.setdefault(row, []).append(rank)
    return groups


def format_table(groups: dict[Row, list[int]]) -> str:
    """A line for each group of ranks: who, what, `file:line` and the source text."""
    by_size = sorted(groups, key=lambda row: (-len(groups[row]), min(groups[row])))
    shown = by_size if len(by_size) <= MOST_ROWS else by_size[: MOST_ROWS - 1]
    cells = [
        (format_ranks(groups[text, site]), text, format_site(site), shorten(source_text(site)))
        for text, site in sorted(shown, key=lambda row: min(groups[row]))
    ]
    # One very long cell must not push the others' source lines off the screen.
    widths = [min(max(map(len, column)), 60) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
    if hidden := by_size[len(shown) :]:
        ranks = format_ranks(rank for row in hidden for rank in groups[row])
        lines.append(f"... and {len(hidden):,} more such lines, for {ranks}")
    return "\n".join(f"  {line}" for line in lines)
