"""Figures, drawn by matplotlib if it is installed. They need no display."""

from __future__ import annotations

import io
from pathlib import Path
from typing import TYPE_CHECKING

from collectives._files import write_file
from collectives.errors import UnsupportedError
from fakehccl.cli.output import check_output

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SUFFIXES = (".png", ".svg", ".pdf")


def check_plot(path: str) -> None:
    """Refuse `--plot path` now, rather than after the work."""
    if Path(path).suffix.lower() not in _SUFFIXES:
        raise ValueError(f"--plot {path} names no format; end it in {', '.join(_SUFFIXES)}")
    check_output("--plot", path)
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise UnsupportedError("--plot needs matplotlib; run `pip install matplotlib`") from None


def new_figure(width: float, height: float) -> Figure:
    from matplotlib.figure import Figure

    return Figure((width, height), dpi=120, layout="constrained")


def save_figure(figure: Figure, path: str) -> None:
    drawn = io.BytesIO()
    figure.savefig(drawn, format=Path(path).suffix[1:].lower())
    write_file(path, drawn.getvalue())
