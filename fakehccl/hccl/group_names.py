"""HCCL finds a group's peers by its name, so members that disagree on the name would hang."""

import zlib
from dataclasses import replace

import numpy as np

from collectives import Communicator, MismatchError
from collectives._calls.buffers import Transfer
from collectives._diagnostics.callsite import call_site
from collectives._diagnostics.format import format_table, group_rows

__tracebackhide__ = True


def check_same_name(comm: Communicator, name: str) -> None:
    """Raise on every member of a new group unless all call it `name`. No watcher sees this."""
    unwatched, site = comm._unwatched(), call_site()
    dispatcher = unwatched._dispatcher
    if dispatcher.backend._is_dry or comm.size == 1:
        return
    # The highest and lowest checksum: gathering the names would be quadratic in the size.
    own = np.array([1, -1], np.int64) * zlib.crc32(name.encode())
    step = replace(dispatcher.plan("all_reduce", own, site, ("max",)), _follows=True)
    if dispatcher.run_step(Transfer(step, comm.rank, own, None), None).sum() == 0:
        return
    rows = unwatched.all_gather_object((f"create_group({name!r})", site))
    comm.close()
    table = format_table(group_rows(zip(comm.world_ranks, rows, strict=True)))
    raise MismatchError(
        f"the members of a new group give it different names\n{table}\n"
        "Use one name, and create groups in the same order on every member."
    )
