"""Maps the user's arrays onto the flat buffers that a backend moves, and back.

The backend gets the user's own memory wherever its order allows, and otherwise a copy.
"""

from typing import Any

import numpy as np
from numpy import empty, ndarray  # Python cannot cache `np.empty`, as numpy has a `__getattr__`

from collectives._calls.arrays import Array, as_target, clear_padding, has_padding, require_fit
from collectives._calls.hooks import CallEvent
from collectives._calls.parts import is_reordered, pack, unpack
from collectives.call import GATHERS, POINT_TO_POINT, Call
from collectives.errors import PlaceholderError
from collectives.placeholder import RUN_ALL_RANKS, Placeholder, result_placeholder

__tracebackhide__ = True

_BOTH, _GIVES, _GETS = (True, True), (True, False), (False, True)
# Whether a rank gives data, and whether it gets a result. A root does both.
_ROLES = {
    **dict.fromkeys(("all_reduce", "reduce_scatter", "all_gather", "all_to_all"), _BOTH),
    **dict.fromkeys(("reduce", "gather"), _GIVES),
    **dict.fromkeys(("broadcast", "scatter"), _GETS),
    "send": _GIVES,
    "recv": _GETS,
}
_IN_PLACE = frozenset({"all_reduce", "broadcast"})

Step = tuple[Call, Array | None, Array | None, Array | None, Any]
"""One request to a backend: `(call, data, buffer, target, result)`.

The backend reads `data` and writes `buffer`. If there is a `target`, `buffer` must then be copied
to it. The user gets `result`. It is a plain tuple, as an object would add 5% to a small MPI call.
"""


class CallPlan:
    """A call, with what `arrange` would otherwise work out each time that it is made."""

    __slots__ = ("call", "dtype", "is_direct", "is_vector", "sends_ravelled", "shape")

    def __init__(self, call: Call) -> None:
        self.call = call
        self.shape, self.dtype = call.result_shape or (), call.dtype
        self.is_vector = len(self.shape) == 1
        self.sends_ravelled = _ROLES[call.kind] is _BOTH and not is_reordered(call)
        """Whether every rank gives its elements in their own order, and gets a result."""
        self.is_direct = not (
            call.concat_axis or (call.axis and call.kind in GATHERS) or has_padding(call.dtype)
        )
        """Whether what the backend writes is the result: in order, and with no padding to zero."""


def arrange(plan: CallPlan, rank: int, x: Any, out: Any, may_write_out: bool = True) -> Step:
    """Check `out`, and choose the buffers. This changes none of the user's arrays.

    For `recv`, `x` is that of the same `sendrecv`, or None.
    """
    if plan.sends_ravelled:
        data = x.ravel()  # a Placeholder raises here, as its values are needed
    else:
        gives, gets = _roles(plan.call, rank)
        data = pack(plan.call, x) if gives else None
        if not gets:
            return plan.call, data, None, None, None
    if out is None:
        out = target = empty(plan.shape, plan.dtype)
        if plan.is_direct:
            return plan.call, data, out if plan.is_vector else out.ravel(), None, out
    elif (
        out is not x
        and may_write_out
        and plan.is_direct
        and type(out) is ndarray
        and out.dtype is plan.dtype
        and out.shape == plan.shape
        and (flags := out.flags).carray  # writable, aligned and contiguous
        # Two arrays that own their memory are cheap to tell apart.
        and flags.owndata
        and data is not None
        and x.flags.owndata
    ):
        return plan.call, data, out if plan.is_vector else out.ravel(), None, out
    else:
        target = as_target(out, plan.shape, plan.dtype)
        may_be_buffer = may_write_out and plan.is_direct
        if may_be_buffer and (buffer := _flat_view(plan.call, target, x, data)) is not None:
            return plan.call, data, buffer, None, out
    return plan.call, data, empty(target.size, plan.dtype), target, out


def arrange_without_peers(
    plan: CallPlan, rank: int, x: Any, out: object, may_write_out: bool = True
) -> Step:
    """For a rank that runs alone: nothing moves, and the result is a Placeholder."""
    call = plan.call
    if (
        len(call.world_ranks) == 1
        and call.kind not in POINT_TO_POINT
        and type(x) is not Placeholder
    ):
        return arrange(plan, rank, x, out, may_write_out)
    _, gets = _roles(call, rank)
    if not gets or out is None:
        return call, None, None, None, result_placeholder(call) if gets else None
    if not isinstance(out, Placeholder):
        as_target(out, call.result_shape, call.dtype)
        raise PlaceholderError(
            f"{call} has no values to write to out; omit out= to get a Placeholder.\n"
            f"{RUN_ALL_RANKS}"
        )
    require_fit(out, call.result_shape, call.dtype)
    return call, None, None, None, out


def report(event: CallEvent, call: Call, data: Array | None) -> Array | None:
    """List a step in `event`. Returns the data to send, which an injected fault may alter."""
    event.steps.append(call)
    if event.tamper is not None and data is not None and data.size:
        data = data.copy()
        event.tamper(data)
        event.tamper = None
    return data


def finish(step: Step, event: CallEvent | None) -> Any:
    """Return the result of a step that the backend has completed."""
    call, _, buffer, target, result = step
    if buffer is not None:
        if event is not None and event.tamper is not None and buffer.size:
            event.tamper(buffer)
            event.tamper = None
        if target is not None:
            if buffer.itemsize > 8:
                clear_padding(buffer)
            unpack(call, buffer, target)
    return result


def cut(flat: Array, counts: tuple[int, ...]) -> list[Array]:
    """Views of consecutive parts of a flat array."""
    parts, start = [], 0
    for count in counts:
        parts.append(flat[start : start + count])
        start += count
    return parts


def _roles(call: Call, rank: int) -> tuple[bool, bool]:
    """Whether a rank gives data, and whether it gets a result."""
    return _BOTH if rank == call.root else _ROLES[call.kind]


def _flat_view(call: Call, target: Array, x: Any, data: Array | None) -> Array | None:
    """`target` as a buffer for the backend, if its layout and the input allow that."""
    if not (target.flags.c_contiguous and target.dtype.isnative):
        return None
    sent = x if call.kind == "recv" else data
    if type(sent) is not ndarray or (target is not x and not np.may_share_memory(target, sent)):
        return target.ravel()
    if call.kind in _IN_PLACE and (target is x or target.ctypes.data == sent.ctypes.data):
        return data
    return None
