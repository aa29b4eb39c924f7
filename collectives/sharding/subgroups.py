"""The communicators that moves run on, kept from one move to the next.

Making one synchronises its members and, on MPI, spends one of a few thousand contexts.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import numpy as np

from collectives.communicator import Communicator
from collectives.errors import CollectiveError
from collectives.sharding.steps import Stage, Step

_MOST_KEPT = 64

# For each communicator, by the fingerprint of a stage and with the latest used last: this rank's
# group, or None if it has not needed one. A rank with nothing to do records the stage all the
# same, so that all ranks forget a group at the same time, and later make it again together.
_kept: WeakKeyDictionary[Communicator, dict[bytes, Communicator | None]] = WeakKeyDictionary()


@contextmanager
def subgroup(comm: Communicator, stage: Stage, step: Step | None) -> Iterator[Communicator]:
    """The communicator for this rank's `step`. Every rank of `comm` enters, for every stage."""
    if stage.kind == "slice":
        yield comm
        return
    kept = _kept.setdefault(comm, {})
    key = stage.fingerprint
    kept[key] = kept.pop(key, None)
    if len(kept) > _MOST_KEPT and (oldest := kept.pop(next(iter(kept)))) is not None:
        oldest.close()
    if step is None or not _needs_group(comm, step):
        yield comm
        return
    group = kept[key]
    if group is None:
        group = kept[key] = comm.group(step.members.tolist())
    try:
        yield group
    except CollectiveError:
        kept[key] = None  # it would only raise that error again
        raise


def _needs_group(comm: Communicator, step: Step) -> bool:
    if step.kind == "exchange":
        return True  # on `comm` itself, a message of ours could match one of the user's
    return step.kind != "slice" and not np.array_equal(step.members, np.arange(comm.size))
