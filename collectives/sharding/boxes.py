"""Boxes: one range of indices for each dim of an array."""

import math

Box = tuple[slice, ...]


def box_shape(box: Box) -> tuple[int, ...]:
    """The shape of the shard that fills `box`."""
    return tuple(span.stop - span.start for span in box)


def box_size(box: Box | None) -> int:
    """How many elements `box` holds. None, the box of a rank outside the mesh, holds none."""
    return 0 if box is None else math.prod(box_shape(box))


def format_box(box: Box) -> str:
    """A box as it would be written in an index: `[0:4, 8:16]`."""
    return "[" + (", ".join(f"{span.start}:{span.stop}" for span in box) or "()") + "]"
