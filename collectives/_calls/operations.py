"""Barriers, messages, objects and groups: the calls that are built from several steps or none."""

import pickle
import reprlib
from dataclasses import replace
from typing import Any

import numpy as np

from collectives._calls.arguments import as_integer, as_members, as_rank, as_tag
from collectives._calls.arrays import Array, as_array
from collectives._calls.buffers import CallPlan
from collectives._calls.dispatch import Dispatcher, PendingCall, timed
from collectives._calls.guards import BufferGuard
from collectives.backend import Work
from collectives.placeholder import Placeholder

__tracebackhide__ = True

_INT64 = np.iinfo(np.int64)


def start_barrier(dispatcher: Dispatcher, *, is_blocking: bool) -> Work[None]:
    with dispatcher.checking("barrier") as site:
        call = dispatcher.bare_call("barrier", site)
        event = dispatcher.announce(call, is_blocking=is_blocking)
    return dispatcher.start_steps([(call, None, None, None, None)], event)


def start_exchange(
    dispatcher: Dispatcher,
    kind: str,
    x: object,
    dst: object,
    src: object,
    like: object,
    out: object,
    tag: object,
    *,
    is_blocking: bool,
) -> Work[Any]:
    """A send, a receive or both. A half whose peer is None is skipped."""
    with dispatcher.checking(kind) as site:
        as_tag(tag)
        steps = []
        guards: list[BufferGuard] | None = None if is_blocking else []
        if dst is not None:
            x = as_array(x, "x")
            plan = dispatcher.plan("send", x, site, (dst, tag))
            steps.append(dispatcher.prepare(plan, x, None, guards))
        if src is not None:
            plan = dispatcher.plan("recv", _template(kind, x, like, out), site, (src, tag))
            steps.append(dispatcher.prepare(plan, x, out, guards))
        if not steps:
            return PendingCall((), (), None)
        event = None
        if dispatcher.watchers:
            halves = [call for call, *_ in steps]
            first, last = halves[0], halves[-1]
            whole = replace(first, kind=kind, src=last.src, result_shape=last.result_shape)
            event = dispatcher.announce(whole, is_blocking=is_blocking, halves=halves)
    return dispatcher.start_steps(steps, event, guards or ())


def _template(kind: str, x: object, like: object, out: object) -> Array | Placeholder:
    if like is not None and out is not None:
        raise TypeError(f"{kind} got both like= and out=; pass only out=, which gives the shape")
    if like is not None:
        return as_array(like, "like")
    if out is not None:
        return as_array(out, "out")
    if x is None:
        raise TypeError(
            f"{kind} got neither like= nor out=; pass one, to state the shape and dtype expected"
        )
    return as_array(x, "x")


def all_to_all_asking_sizes(
    dispatcher: Dispatcher, x: object, axes: tuple[object, object], send_sizes: object, out: object
) -> Any:
    """An `all_to_all` whose ranks first tell each other what they will send."""
    with dispatcher.checking("all_to_all") as site:
        array = as_array(x, "x")
        whole = dispatcher.plan("all_to_all", array, site, (*axes, send_sizes, None)).call
        dispatcher.require_peers(whole, "; pass recv_sizes too")
        if isinstance(array, Placeholder) and not dispatcher.backend._is_dry:
            array._refuse()
        event = dispatcher.announce(whole)
    size = len(whole.world_ranks)
    if whole.axis != whole.concat_axis:
        lengths = (whole.shape[whole.concat_axis],) * size
    else:
        lengths = whole.send_sizes or (whole.shape[whole.axis] // size,) * size
    with timed(event):
        recv_sizes = dispatcher.run_part(
            whole, "all_to_all", np.array(lengths), (0, 0, None, None), is_first=True
        )
        with dispatcher.checking("all_to_all"):
            args = *axes, whole.send_sizes, recv_sizes
            call = dispatcher.plan("all_to_all", array, site, args).call
            step = dispatcher.prepare(CallPlan(replace(call, _follows=True)), array, out, None)
        if event is not None:
            event.call = call
        return dispatcher.run_step(step, event)


def broadcast_object(dispatcher: Dispatcher, obj: object, root: object) -> Any:
    backend = dispatcher.backend
    with dispatcher.checking("broadcast_object") as site:
        root = as_rank(root, "root", len(backend.world_ranks))
        whole = dispatcher.bare_call("broadcast_object", site, root=root)
        dispatcher.require_peers(whole)
        payload = _pickled(obj if backend.rank == root else None)
        event = dispatcher.announce(whole)
    with timed(event):
        own = np.array(payload.size)
        length = int(dispatcher.run_part(whole, "broadcast", own, (root,), is_first=True))
        template = payload if backend.rank == root else Placeholder(length, np.uint8)
        return pickle.loads(dispatcher.run_part(whole, "broadcast", template, (root,), event))


def all_gather_object(dispatcher: Dispatcher, obj: object) -> list[Any]:
    with dispatcher.checking("all_gather_object") as site:
        whole = dispatcher.bare_call("all_gather_object", site)
        dispatcher.require_peers(whole)
        payload = _pickled(obj)
        event = dispatcher.announce(whole)
    with timed(event):
        own = np.array(payload.size)
        sizes = dispatcher.run_part(whole, "all_gather", own, (0, None), is_first=True)
        joined = dispatcher.run_part(whole, "all_gather", payload, (0, sizes), event)
        return [pickle.loads(part.data) for part in np.split(joined, np.cumsum(sizes[:-1]))]


def _pickled(obj: object) -> Array:
    try:
        return np.frombuffer(pickle.dumps(obj, pickle.HIGHEST_PROTOCOL), np.uint8)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(
            f"obj={reprlib.repr(obj)} cannot be pickled ({error}); send plain data instead"
        ) from None


def group(dispatcher: Dispatcher, ranks: object) -> Dispatcher:
    backend = dispatcher.backend
    with dispatcher.checking("group") as site:
        members = as_members(ranks, backend.rank, len(backend.world_ranks))
        call = dispatcher.bare_call("group", site, members=members)
        event = dispatcher.announce(call)
    with timed(event):
        return dispatcher.child(backend.subgroup(call), event)


def split(dispatcher: Dispatcher, color: object, key: object) -> Dispatcher | None:
    with dispatcher.checking("split") as site:
        color = None if color is None else _as_int64(color, "color")
        key = _as_int64(key, "key")
        call = dispatcher.bare_call("split", site)
        dispatcher.require_peers(call, "; comm.group(ranks) does not")
        event = dispatcher.announce(call)
    with timed(event):
        backend = dispatcher.backend.split(call, color, key)
        return None if backend is None else dispatcher.child(backend, event)


def _as_int64(value: object, name: str) -> int:
    number = as_integer(int(value) if isinstance(value, bool | np.bool_) else value, name)
    if not _INT64.min <= number <= _INT64.max:
        raise ValueError(f"{name}={number} does not fit in 64 bits; use a smaller number")
    return number
