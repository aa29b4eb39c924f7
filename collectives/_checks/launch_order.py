"""Counts a rank's collectives, so that peers can tell if they were started in another order.

Each collective states how many the rank has started, since its last on that group, on every group
that has all of the same ranks. Members that start two groups' calls in one order state the same.
Differences repeat from step to step where totals would not, so the calls stay cached.
"""

from __future__ import annotations

from collectives._diagnostics.callsite import NOWHERE, Site


class LaunchCount:
    """Of one group on one rank. It outlives the group, which ranks may drop at different times."""

    def __init__(self, members: frozenset[int], family: list[LaunchCount]) -> None:
        self.name = ""
        """The adapter sets this to what all members call the group."""
        self._members = members
        self._total, self._last_site = 0, NOWHERE
        self._is_closed = False
        self._wider: dict[LaunchCount, int] = {}
        """The groups that have all of this one's ranks, with their totals at its last call."""
        if len(members) > 1:
            for other in family:
                for narrow, wide in ((self, other), (other, self)):
                    if not narrow._is_closed and narrow._members <= wide._members:
                        narrow._wider[wide] = 0
            family.append(self)

    def add(self, site: Site) -> tuple[tuple[tuple[str, int], ...], tuple[Site, ...]]:
        """Count a collective, and give `Launch.earlier` and `Launch.earlier_sites` for it."""
        found = []
        for wide, seen in list(self._wider.items()):
            if wide._total > seen:
                found.append((wide.name, wide._total - seen, wide._last_site))
                self._wider[wide] = wide._total
            elif wide._is_closed:
                del self._wider[wide]
        self._total, self._last_site = self._total + 1, site
        found.sort()
        return tuple(entry[:2] for entry in found), tuple(entry[2] for entry in found)

    def close(self) -> None:
        self._is_closed, self._wider = True, {}
