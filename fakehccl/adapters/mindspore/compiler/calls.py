"""Makes the calls of a compiled graph on this rank's communicators.

The order is the graph's own, inputs first. MindSpore chains a pipeline's sends, receives and
micro-batches by explicit edges. Where it leaves two messages unordered its backend may choose, so
a send or receive is waited for only when a later collective depends on it.

MindSpore's kernels pass no tag to HCCL, which matches messages by order alone. So, as in PyNative
mode, a receive that meets another tag's message is a mismatch. The tags that the compiler gives to
a pipeline's messages are not the user's to mend, and are left out.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from collectives import Communicator, Placeholder, UnsupportedError, Work
from collectives._calls import access
from collectives.call import Launch
from fakehccl.adapters.mindspore import groups, requests
from fakehccl.adapters.mindspore.compiler.mindir import CollectiveNode, Graph, Spec
from fakehccl.hccl import manage, state

__tracebackhide__ = True


class _GraphCall(NamedTuple):
    request: requests.OperatorCall
    spec: Spec | None
    node: int
    after: int
    tag: int = 0


def are_wanted() -> bool:
    """Nothing sees the calls of a lone rank, unless it has a chip to check them against."""
    caller = state.current()
    return not isinstance(caller, state.LoneRank) or caller.chip is not None


def make_calls(graph: Graph, rank: int) -> None:
    """Make one step's calls, for a graph that was compiled for `rank`."""
    steps = [step for item in enumerate(graph.collectives) for step in _steps(*item)]
    if steps and rank != (actual := manage.get_rank_id()):
        raise ValueError(
            f"rank {actual} has compiled the graph of rank {rank}; leave global_rank out of "
            "set_auto_parallel_context, or pass get_rank()"
        )
    # Creating a group waits for its members, so all ranks must go by one order.
    comms = {name: _open(name) for name in sorted({step.request.group for step in steps})}
    pending: list[tuple[int, Work[Any]]] = []
    for step in steps:
        for item in [item for item in pending if step.after >> item[0] & 1]:
            pending.remove(item)
            item[1].wait()
        comm = comms[step.request.group]
        x = None if step.spec is None else _stand_in(comm, step.spec, step.request.is_flat)
        if step.request.kind in ("send", "recv"):
            pending.append((step.node, _start_message(comm, step, x)))
        else:
            step.request.run(comm, x)
    for _, work in pending:
        work.wait()


def _start_message(comm: Communicator, step: _GraphCall, x: Any) -> Work[Any]:
    request = step.request
    if access.is_waived(comm, "tags"):
        return replace(request, options=request.options | {"tag": step.tag}).start(comm, x)
    access.set_purpose(comm, Launch("hccl", tag=step.tag))
    try:
        return request.start(comm, x)
    finally:
        access.set_purpose(comm, None)


def _users_tag(node: CollectiveNode) -> int:
    is_from_pipeline = "dst_global_rank" in node.attributes or "src_global_rank" in node.attributes
    return 0 if is_from_pipeline else int(node.attributes.get("sr_tag", 0))


def _open(name: str) -> Communicator:
    members, caller = groups.compiler_groups.get(name), state.current()
    if members and (name not in caller.groups or caller.groups[name].creator != caller.rank):
        manage.create_group(name, len(members), list(members))
    return groups.communicator(name)


def _stand_in(comm: Communicator, spec: Spec, is_flat: bool) -> Any:
    """With real peers, something must travel. Nobody reads it."""
    shape = (math.prod(spec.shape),) if is_flat else spec.shape
    is_dry = access.is_dry(comm)
    return Placeholder(shape, spec.dtype) if is_dry else np.zeros(shape, spec.dtype)


def _steps(number: int, node: CollectiveNode) -> Iterator[_GraphCall]:
    if node.is_conditional:
        raise unknowable(f"its {node.name} lies in a branch or loop that a tensor's value decides")
    if node.name not in requests.OPERATORS:
        raise unknowable(f"its {node.name} has no counterpart among a Communicator's calls")
    inputs = [value for value in node.inputs if not value.is_state]
    if node.name == "Barrier":
        yield _GraphCall(requests.OPERATORS[node.name](node.attributes), None, number, node.after)
        return
    others = [] if node.name in ("Send", "Receive") else [value.constant for value in inputs[1:]]
    if any(value is None for value in others):
        raise unknowable(f"its {node.name} takes its sizes from a tensor that the graph computes")
    request = requests.OPERATORS[node.name](node.attributes, *others)
    types = node.type if node.name == "Receive" else inputs[0].type
    for spec in [types] if types is None or isinstance(types, Spec) else types:
        if not isinstance(spec, Spec) or any(length < 0 for length in spec.shape):
            raise unknowable(f"its {node.name} has a shape that is known only when the graph runs")
        yield _GraphCall(request, spec, number, node.after, _users_tag(node))


def unknowable(reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"fakehccl cannot list the calls of this graph: {reason}. Its slices and "
        "layouts can still be read, by compiling it on a lone rank with no chip"
    )
