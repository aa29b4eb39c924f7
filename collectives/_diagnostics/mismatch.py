"""Decides whether ranks' calls fit together, and builds the error when they do not."""

from collections.abc import Sequence

from collectives._checks.waivers import how_to_waive
from collectives._diagnostics.format import Row, format_ranks, format_table, group_rows, join_words
from collectives.call import GATHERS, Call
from collectives.errors import MismatchError

_ASPECTS = ("kind", "dtype", "op", "root", "axis", "shape", "sizes", "layouts", "strides")

_REMEDIES = {
    "kind": "Every rank must make the same calls in the same order.",
    "dtype": "Convert x to one dtype on every rank, Python scalars too.",
    "shape": "Every rank must state the same shape, but for lengths that sizes= gives.",
    "layouts": "Every rank must move an array of one shape between the same two layouts.",
    "strides": "The backend moves memory as it lies, so it would scramble the elements. "
    f"Pass tensor.contiguous() on every rank.\n{how_to_waive('contiguous')}",
    "tag": "nccl and hccl ignore tags, and match messages in the order posted, so this receive "
    f"would get the wrong one. Receive in the order of the sends.\n{how_to_waive('tags')}",
}


def signature(call: Call) -> tuple[object, ...]:
    """What every rank must pass alike, in the order of the aspects that errors name."""
    shape: list[int | None] = list(call.shape or ((1,) if call.kind in GATHERS else ()))
    sizes: object = call.sizes
    if (call.kind in GATHERS and call.sizes is not None) or is_pairwise(call):
        shape[call.axis] = None
    elif call.kind == "all_to_all":
        sizes = call.send_sizes, call.recv_sizes
        if call.recv_sizes is not None:
            shape[call.concat_axis] = None
    kind = (call._whole or call).kind
    dtype = None if call.dtype is None else call.dtype.name
    axes = call.axis, call.concat_axis
    form = kind, call._whole is None
    layout = call._launch.layout
    return form, dtype, call.op, call.root, axes, tuple(shape), sizes, call._purpose, layout


def is_pairwise(call: Call) -> bool:
    """Whether ranks may give different sizes, so long as each pair agrees."""
    return call.kind == "all_to_all" and call.axis == call.concat_axis


def pairwise_lengths(call: Call) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The lengths sent to each rank, and those expected from each."""
    assert call.result_shape is not None
    size = len(call.world_ranks)
    return (
        call.send_sizes or (call.shape[call.axis] // size,) * size,
        call.recv_sizes or (call.result_shape[call.axis] // size,) * size,
    )


def compare_collectives(calls: Sequence[Call], number: int, is_world: bool) -> MismatchError | None:
    """The error for all members' `number`-th calls, or None if they fit or were all refused."""
    first = calls[0]
    others = {id(call): call for call in calls if call is not first}
    distinct = [first, *others.values()]
    refusals = [call._refusal is not None for call in distinct]
    if all(refusals) or (len(distinct) == 1 and not _has_sizes(distinct)):
        return None
    if any(refusals):
        refusers = format_ranks(
            call.world_ranks[rank] for rank, call in enumerate(calls) if call._refusal is not None
        )
        problem, remedy = f"was refused on {refusers}", "A refused call still counts as a call."
    elif aspects := _blaming_layouts(_differences(distinct), distinct):
        problem = f"differs in {join_words(aspects)}"
        remedy = _REMEDIES.get(aspects[0], f"Every rank must pass the same {aspects[0]}.")
    elif is_pairwise(calls[0]) and (remedy := _unmatched_pair(calls, distinct)):
        problem = "differs in " + ("sizes" if _has_sizes(distinct) else "shape")
    else:
        return None
    members = calls[0].world_ranks
    rows = {id(call): _row(call) for call in distinct}
    table = format_table(group_rows(zip(members, (rows[id(call)] for call in calls), strict=True)))
    where = name_group(members, is_world)
    return MismatchError(f"call {number} on {where} {problem}\n{table}\n{remedy}")


def compare_messages(send: Call, recv: Call) -> MismatchError | None:
    """The error for a send and the receive that it met, or None if they fit."""
    aspects = [name for name in ("dtype", "shape") if getattr(send, name) != getattr(recv, name)]
    if send._launch is not recv._launch:
        if (send._launch.tag or 0) != (recv._launch.tag or 0):
            aspects = ["tag"]
        elif send._launch.layout != recv._launch.layout:
            aspects.append("strides")
    if not (aspects := _blaming_layouts(aspects, (send, recv))):
        return None
    assert send.dst is not None
    assert recv.src is not None
    sender, receiver = send.world_ranks[recv.src], send.world_ranks[send.dst]
    table = format_table({_row(send): [sender], _row(recv): [receiver]})
    remedy = "Messages of one tag match in the order posted; like= or out= must fit what is sent."
    return MismatchError(
        f"a send from rank {sender} and its receive on rank {receiver} differ in "
        f"{join_words(aspects)}\n{table}\n"
        f"{remedy if aspects[0] in ('dtype', 'shape') else _REMEDIES[aspects[0]]}"
    )


def name_group(members: tuple[int, ...], is_world: bool) -> str:
    if is_world:
        return f"the world group ({len(members):,} rank{'s' * (len(members) > 1)})"
    return f"the group of {format_ranks(members)}"


def _row(call: Call) -> Row:
    launch, words = call._launch, [str(call), call._purpose]
    if launch.layout:
        words.append(f"with dims in the order {launch.layout}")
    return " ".join(filter(None, words)), call.site


def _blaming_layouts(aspects: list[str], calls: Sequence[Call]) -> list[str]:
    """Where ranks make different moves, that is the cause of whatever else differs."""
    purposes = {call._purpose for call in calls}
    return ["layouts"] if len(purposes) > 1 and None not in purposes else aspects


def _differences(calls: Sequence[Call]) -> list[str]:
    if len({(call._whole or call).kind for call in calls}) > 1:
        return ["kind"]
    if len({call._whole is None for call in calls}) > 1:
        return ["sizes"]  # some ranks gave recv_sizes, and the others ask for them
    columns = zip(*{signature(call) for call in calls}, strict=True)
    aspects = [name for name, column in zip(_ASPECTS, columns, strict=True) if len(set(column)) > 1]
    if "shape" in aspects and len({call.shape for call in calls}) == 1:
        aspects.remove("shape")  # only the dim that may vary differs
    return aspects


def _has_sizes(calls: Sequence[Call]) -> bool:
    return any(call.send_sizes or call.recv_sizes for call in calls)


def _unmatched_pair(calls: Sequence[Call], distinct: Sequence[Call]) -> str:
    if not _has_sizes(distinct) and len({call.shape for call in distinct}) == 1:
        return ""
    sent, expected = zip(*map(pairwise_lengths, calls), strict=True)
    members = calls[0].world_ranks
    for receiver, arriving in enumerate(zip(*sent, strict=True)):
        if arriving != expected[receiver]:
            sender = next(i for i, n in enumerate(arriving) if n != expected[receiver][i])
            return (
                f"Rank {members[sender]} sends length {arriving[sender]} to rank "
                f"{members[receiver]}, which expects {expected[receiver][sender]}. "
                "Given only send_sizes, all_to_all works out recv_sizes."
            )
    return ""
