"""Decides from the ranks' reports whether any of them can go on."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from collectives._diagnostics.deadlock import (
    Blocked,
    Elsewhere,
    Failed,
    Returned,
    Standing,
    deadlock_error,
    format_standings,
)
from collectives._diagnostics.format import format_ranks
from collectives.call import Call
from collectives.errors import DeadlockError
from collectives.mpi.lanes import COLLECTIVES, LaneKey

Counts = dict[bytes, dict[LaneKey, int]]
"""A number of calls, by communicator and lane."""


class Awaited(NamedTuple):
    channel: bytes
    lane: LaneKey
    turn: int
    call: Call
    members: tuple[int, ...]
    is_world: bool


class RankStatus(NamedTuple):
    """Where one rank stands."""

    state: Awaited | Returned | Failed | Elsewhere
    posted: Counts
    left: frozenset[bytes]
    """The communicators in which it takes no further part."""


def counterpart(lane: LaneKey, rank: int) -> LaneKey:
    """The peer's lane that matches a lane of world rank `rank`."""
    if lane == COLLECTIVES:
        return lane
    return "recv" if lane[0] == "send" else "send", rank, lane[2]


def find_deadlock(reports: Mapping[int, RankStatus]) -> DeadlockError | None:
    """The error, if no awaited call has been made by all that it needs. Every rank has reported.

    The reports may be of different ages: whichever rank went on first could do so only on calls
    that the others had made before they reported.
    """
    standings = _standings(reports)
    blocked = [(rank, s) for rank, s in standings.items() if isinstance(s, Blocked)]
    for rank, standing in blocked:
        awaited = reports[rank].state
        assert isinstance(awaited, Awaited)
        if not standing.needs or any(
            isinstance(reports[peer].state, Failed) or awaited.channel in reports[peer].left
            for peer in standing.needs
        ):
            return None  # the call will complete, or word of the peer is on its way
    return deadlock_error(standings) if blocked else None


def timeout_error(
    rank: int, seconds: float, reports: Mapping[int, RankStatus], world_ranks: tuple[int, ...]
) -> DeadlockError:
    """The error for a call that `rank` gives up on. Ranks that are busy have not reported."""
    silent = RankStatus(
        Elsewhere("outside any call: busy, or stuck in other code"), {}, frozenset()
    )
    standings = _standings({peer: reports.get(peer, silent) for peer in world_ranks})
    own = standings[rank]
    whom = f" for {format_ranks(own.needs)}" if isinstance(own, Blocked) and own.needs else ""
    return DeadlockError(
        f"rank {rank} has waited{whom} past the timeout of {seconds:g} s\n"
        f"{format_standings(standings)}\n"
        "If a rank is only slow, pass a longer timeout= to init()."
    )


def _standings(reports: Mapping[int, RankStatus]) -> dict[int, Standing]:
    standings: dict[int, Standing] = {}
    absent: dict[object, tuple[int, ...]] = {}
    for rank, (state, _, _) in reports.items():
        if isinstance(state, Failed):
            standings[rank] = Elsewhere("has failed", state.site)
        elif isinstance(state, Awaited):
            lane = counterpart(state.lane, rank)
            key = state.channel, state.lane, lane, state.turn
            if key not in absent:
                absent[key] = tuple(
                    peer
                    for peer in _involved(state)
                    if reports[peer].posted.get(state.channel, {}).get(lane, 0) <= state.turn
                )
            standings[rank] = Blocked(state.call, absent[key], state.is_world)
        else:
            standings[rank] = state
    return standings


def _involved(awaited: Awaited) -> tuple[int, ...]:
    return awaited.members if awaited.lane == COLLECTIVES else (awaited.lane[1],)
