"""Which ranks take part in an operation on a whole model, whose arrays may be on groups."""

from collections.abc import Sequence

from collectives._calls.access import is_subgroup
from collectives._diagnostics.format import format_ranks
from collectives.communicator import Communicator
from collectives.sharding.array import check_communicator


def whole_job(
    caller: str, of_arrays: Sequence[Communicator], given: Communicator | None
) -> Communicator:
    """Return `given`, or else the arrays' communicator if that is the world.

    If each stage of a pipeline used its own group, the stages would overwrite each other's
    checkpoint, or clip by different norms. So for arrays on a group, the user must choose.
    """
    if given is None:
        if not of_arrays:
            raise ValueError(f"{caller} got no sharded arrays, so it needs comm= to know its ranks")
        if group := next((comm for comm in of_arrays if is_subgroup(comm)), None):
            raise ValueError(
                f"{caller} got arrays on a group, of world {format_ranks(group.world_ranks)}; "
                "pass comm=: the world to include the other groups' arrays, or that group alone"
            )
        given = of_arrays[0]
    check_communicator(given)
    for comm in of_arrays:
        if comm is not given and not set(comm.world_ranks) <= set(given.world_ranks):
            raise ValueError(
                f"{caller} got an array on world {format_ranks(comm.world_ranks)}, "
                f"but comm has only {format_ranks(given.world_ranks)}"
            )
    return given
