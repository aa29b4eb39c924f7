"""HCCL finds a group's peers by its name, so members that disagree on the name would hang."""

import zlib

import numpy as np

from collectives import Communicator, MismatchError
from collectives._calls import access
from collectives._diagnostics.callsite import call_site
from collectives._diagnostics.format import format_table, group_rows

__tracebackhide__ = True


def check_same_name(comm: Communicator, name: str) -> None:
    """Raise on every member of a new group unless all call it `name`. No watcher sees this."""
    unwatched, site = comm._unwatched(), call_site()
    if access.is_dry(comm) or comm.size == 1:
        return
    # The highest and lowest checksum: gathering the names would be quadratic in the size.
    own = np.array([1, -1], np.int64) * zlib.crc32(name.encode())
    if access.run_unnumbered(unwatched, "all_reduce", own, site, "max").sum() == 0:
        return
    rows = unwatched.all_gather_object((f"create_group({name!r})", site))
    comm.close()
    table = format_table(group_rows(zip(comm.world_ranks, rows, strict=True)))
    raise MismatchError(
        f"the members of a new group give it different names\n{table}\n"
        "Use one name, and create groups in the same order on every member."
    )
