"""Who sent how much to whom."""

from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from collectives._trace.members import parse_members
from collectives._trace.reader import Timeline
from fakehccl.cli.plot import new_figure, save_figure
from fakehccl.cli.units import format_bytes

_MOST_CELLS = 256
_MOST_LABELLED = 8
_WIDEST_LINEAR_RANGE = 30


class Traffic(NamedTuple):
    sent: NDArray[np.float64]
    """Bytes, from the row's ranks to the column's."""
    ranks_in_a_cell: int


def traffic_of(timeline: Timeline, most_cells: int) -> Traffic:
    """Neighbouring ranks are added together, where a row would have more than `most_cells`."""
    width = max(-(-timeline.size // most_cells), 1)
    cells = -(-timeline.size // width)
    sent = np.zeros((cells, cells))
    shares: Counter[tuple[str, int]] = Counter()
    for record in timeline.records:
        if record.senders is None:
            shares[record.members, record.rank // width] += record.received_bytes
        else:
            for sender, nbytes in record.senders.items():
                sent[sender // width, record.rank // width] += nbytes
    for (text, cell), total in (+shares).items():
        members = parse_members(text)
        senders = np.bincount(np.array(members) // width, minlength=cells)
        senders[cell] -= 1  # a rank gets nothing from itself
        sent[:, cell] += senders * (total // (len(members) - 1))
    return Traffic(sent, width)


def plot_traffic(timeline: Timeline, path: str) -> None:
    """A heat map, in which pairs that sent nothing are blank."""
    sent, width = traffic_of(timeline, _MOST_CELLS)
    if not sent.any():
        raise ValueError("no rank received anything in this trace, so there is nothing to plot")
    figure = new_figure(6.4, 5.2)
    axes, edge = figure.add_subplot(), len(sent) * width - 0.5
    is_lopsided = sent.max() > _WIDEST_LINEAR_RANGE * sent[sent > 0].min()
    unit = 1024 ** min((int(sent.max()).bit_length() - 1) // 10, 4)  # so that ticks are round
    image = axes.imshow(
        np.ma.masked_equal(sent, 0) / unit,
        cmap="viridis_r",
        norm="log" if is_lopsided else "linear",
        vmin=None if is_lopsided else 0,
        extent=(-0.5, edge, edge, -0.5),
        interpolation="nearest",
    )
    label = format_bytes(unit).removeprefix("1 ") + f", for {width} ranks by {width}" * (width > 1)
    figure.colorbar(image, label=label, format="{x:g}")
    axes.set(title="Who sent how much to whom", xlabel="to rank", ylabel="from rank")
    axes.locator_params(integer=True, min_n_ticks=1)
    if len(sent) <= _MOST_LABELLED:
        is_dark = np.asarray(image.norm(sent / unit)) > 0.45
        for row, column in np.argwhere(sent):
            colour = "white" if is_dark[row, column] else "black"
            label = format_bytes(sent[row, column])
            axes.text(column, row, label, color=colour, ha="center", va="center", fontsize=8)
    save_figure(figure, path)
