"""One rank's view of a communicator, and the handle that all its calls start from."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any

from collectives._diagnostics.format import format_ranks
from fakehccl.adapters.mpi4py import session, tracing
from fakehccl.adapters.mpi4py.constants import PROC_NULL, ROOT
from fakehccl.adapters.mpi4py.errors import fail
from fakehccl.adapters.mpi4py.handles import PREDEFINED, Attributed, State
from fakehccl.adapters.mpi4py.session import Session, Transfer
from fakehccl.adapters.mpi4py.sites import call_site
from fakehccl.runtime.mpi.protocol import Collective, Label, Outcome, Part, Signature

__tracebackhide__ = True

# Traces number a rank's groups, and those of `Communicator` count from 1.
_FIRST_TRACED_GROUP = 1 << 32

_TRACED_AS = {
    "allgather": "all_gather",
    "allreduce": "all_reduce",
    "alltoall": "all_to_all",
    "bcast": "broadcast",
    "reduce_scatter_block": "reduce_scatter",
}


class CommState(State):
    def __init__(
        self, owner: Session, context: Hashable, local: Sequence[int], remote: Sequence[int] = ()
    ) -> None:
        """`local` and `remote` are world ranks. Only an intercommunicator has the second."""
        self.session, self.context = owner, context
        self.local, self.remote = tuple(local), tuple(remote)
        self.peers = self.remote or self.local
        self.members = tuple(sorted(self.local + self.remote)) if remote else self.local
        self.rank = self.local.index(owner.rank)
        self.topology: Any = None
        self.errhandler: Any = PREDEFINED["ERRORS_RETURN"]._state
        self.hints: dict[str, str] = {}
        self.attached: Any = None
        self.locks: dict[Hashable, threading.Lock] = {}
        self.private: Any = None
        """What `mpi4py.util.pkl5` makes its collectives on."""
        self._group = 0 if context == "world" else _FIRST_TRACED_GROUP + next(owner.numbers)

    def label(self, name: str, arguments: str) -> Label:
        return name, f"{name}({arguments}){self._where}", call_site()

    @cached_property
    def _where(self) -> str:
        if self.predefined:
            return "" if self.predefined == "COMM_WORLD" else " on MPI_COMM_SELF"
        return f" on a communicator of {format_ranks(self.members)}"

    def traced(self, kind: str) -> tracing.Details | None:
        if not self.session.tracers:
            return None
        return tracing.Details(
            kind, self.members, self.members.index(self.session.rank), self._group
        )

    def peer(self, rank: int, role: str) -> int:
        """The world rank of a `role` such as "dest"."""
        if not 0 <= operator.index(rank) < len(self.peers):
            fail(
                "ERR_ROOT" if role == "root" else "ERR_RANK",
                f"{role}={rank} is not a rank of this communicator, which has {len(self.peers)}",
            )
        return self.peers[rank]

    def roles(self, root: int) -> tuple[Any, bool, bool]:
        """The root's world rank, whether this is it, and whether this rank exchanges with it."""
        if not self.remote:
            return self.peer(root, "root"), root == self.rank, True
        if root in (ROOT, PROC_NULL):
            return self.session.rank if root == ROOT else ..., root == ROOT, False
        return self.peer(root, "root"), False, True

    def collective(
        self,
        name: str,
        parts: dict[tuple[int, int] | None, Part],
        wants: list[tuple[int, int, Signature | None]],
        finish: Callable[[Outcome], Any] | None,
        *,
        shown: Sequence[object] = (),
        root: Any = None,
        op: str | None = None,
        agreed: Hashable = None,
        fold: tuple[str, str] | None = None,
    ) -> Transfer:
        """`agreed` is what the members must all pass, besides the root and the op."""
        words = [*map(str, shown), *([f"op={op}"] if op else [])]
        words += [f"root={root}"] if isinstance(root, int) else []
        label = self.label(name, ", ".join(words))
        terms = name, root, op, agreed
        request = Collective(label, self.context, self.members, terms, parts, wants, fold)
        kind = name.removeprefix("I").removesuffix("_init").lower() if self.session.tracers else ""
        kind = kind.rstrip("vw")
        return Transfer(request, finish, trace=self.traced(_TRACED_AS.get(kind, kind)))


class CommHandle(Attributed):
    _error_class, _null = "ERR_COMM", "COMM_NULL"

    def _live(self) -> CommState:
        state = super()._live()
        if state.predefined is None:
            if state.context is None:
                fail("ERR_COMM", "the communicator of an Idup was used before its request's Wait")
            found: CommState = state
            return found
        owner = session.current()
        return owner.comms.get(state.predefined) or define(owner, state.predefined, owner.members)


def define(owner: Session, name: str, members: Sequence[int]) -> CommState:
    """Give a rank its COMM_WORLD, of `members`, or its COMM_SELF."""
    if name == "COMM_SELF":
        state = CommState(owner, ("self", owner.rank), [owner.rank])
    else:
        state = CommState(owner, "world" if members == owner.members else tuple(members), members)
    state.predefined, state.name = name, f"MPI_{name}"
    owner.comms[name] = state
    return state
