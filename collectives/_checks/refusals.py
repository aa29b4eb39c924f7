"""The errors of the checks that one rank can make alone."""

from collectives._checks.waivers import how_to_waive
from collectives._diagnostics.format import Row, format_table
from collectives.errors import BufferModifiedError, UnsupportedError


class RefusedArgumentError(UnsupportedError, ValueError):
    """Real backends raise a RuntimeError or a ValueError for these, so it is both."""


def explain(title: str, rank: int, rows: list[Row], advice: str, check: str) -> str:
    table = format_table({row: [rank] for row in rows})
    return f"{title}\n{table}\n{advice}\n{how_to_waive(check)}"


def early_read_error(rank: int, rows: list[Row]) -> BufferModifiedError:
    title = "a call's input is the out of a pending call"
    advice = "It holds no result until wait() returns. Wait first."
    return BufferModifiedError(explain(title, rank, rows, advice, "buffers"))


def overlap_error(rank: int, rows: list[Row], which: str) -> BufferModifiedError:
    advice = "On hardware one result would overwrite the other. Give each an array of its own."
    return BufferModifiedError(explain(f"{which} share memory", rank, rows, advice, "buffers"))
