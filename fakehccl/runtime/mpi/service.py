"""Serves the MPI requests of one world's ranks.

Whatever MPI's rules decide is done at once. Everything else is put off until no rank can run, when
the most is known: a wildcard then has all its senders to choose from, and a poll that still finds
nothing is told so. That makes a run a function of its choices, whatever the order of ranks.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

from collectives._diagnostics.deadlock import (
    Failed,
    Returned,
    Standing,
    deadlock_error,
    peer_lost_error,
)
from collectives.errors import CollectiveError, DeadlockError, LeakError
from fakehccl.runtime.matching import Post
from fakehccl.runtime.mpi import reports
from fakehccl.runtime.mpi.attached import AttachedBuffers
from fakehccl.runtime.mpi.choices import Choice, Key, RunPlan, current_plan
from fakehccl.runtime.mpi.collectives import CollectiveMatcher
from fakehccl.runtime.mpi.held import HeldReceive
from fakehccl.runtime.mpi.messages import SENT, MessageMatcher, accepts
from fakehccl.runtime.mpi.protocol import (
    Collective,
    Flush,
    Label,
    Operation,
    Outcome,
    Receive,
    Request,
    Send,
)
from fakehccl.runtime.rank import Rank
from fakehccl.runtime.scheduler import Chooser
from fakehccl.runtime.waits import MOST_IDLE_POLLS, Waits

__tracebackhide__ = True

# A poll ends after this many requests, since ranks that never block may be waiting for its rank.
_MOST_REQUESTS_DURING_A_POLL = 1000
_IDLE_POLLS_TO_RELAX = 200


class _Wait:
    """One task's wait for operations."""

    def __init__(
        self, rank: int, label: Label, operations: list[Operation], until: str, deadline: int | None
    ) -> None:
        self.rank, self.label, self.operations, self.until = rank, label, operations, until
        self.deadline = deadline
        """For a poll: the count of requests at which it is over in any case."""
        self.chosen: list[Operation] | None = None
        self.error: CollectiveError | None = None

    @property
    def stuck(self) -> list[Operation]:
        return [operation for operation in self.operations if operation.outcome is None]


class MpiService:
    def __init__(self, ranks: Sequence[Rank], waits: Waits, seed: int | None) -> None:
        self.ranks, self._waits, self._seed = ranks, waits, seed
        self.failures: dict[int, Failed] = {}
        """The ranks that have failed a test, and are still running."""
        self.between_phases: dict[int, Standing] = {}
        """The ranks that wait between two phases of a test."""
        self.extensions: dict[str, Any] = {}
        self._warnings: list[str] = []
        self._waiting: dict[_Wait, None] = {}
        self._freed: dict[tuple[int, int], Operation] = {}
        self._sources: dict[Key, int] = {}
        self._held: dict[Key, HeldReceive] = {}
        self._allows_leaks = False
        self._finished = {rank.index for rank in ranks if rank.has_returned}
        self._last_calls: dict[int, Label] = {}
        self._requests = self._idle_polls = 0
        self.drop_operations()
        self.follow(current_plan.get())

    def follow(self, plan: RunPlan | None) -> None:
        """Start counting choices anew. With no plan, this is a single run."""
        chooser = None if self._seed is None else Chooser(self._seed)
        self.plan = plan or RunPlan(chooser=chooser)
        self._causes = [0] * len(self.ranks)
        self._counts: Counter[tuple[int, str]] = Counter()
        self._wildcard_choices: defaultdict[int, list[tuple[Choice, Receive]]] = defaultdict(list)
        self._passed_over: list[tuple[Choice, Operation]] = []

    def drop_operations(self) -> None:
        self._messages, self._collectives = MessageMatcher(), CollectiveMatcher()
        self._attached = AttachedBuffers(lambda each: each.number in self.operations[each.rank])
        self.operations: list[dict[int, Operation]] = [{} for _ in self.ranks]
        """By rank and number: those that have not been completed or freed."""

    # What ranks ask for. Each takes the rank first.

    def start(self, rank: int, requests: Sequence[tuple[int, Request]]) -> None:
        self.ranks[rank].yield_if_shuffled()
        self.plan.was_used = True
        for number, request in requests:
            operation = Operation(rank, number, request, self._causes[rank])
            self.operations[rank][number], self._last_calls[rank] = operation, request.label
            if self._waits.clocks is not None:
                operation.stamp.sent = self._waits.clocks.release(rank)
            if isinstance(request, Send):
                self._send(operation)
            elif isinstance(request, Collective):
                self._collectives.post(operation)
            elif isinstance(request, Flush):
                self._attached.flush(operation, waits=not self.plan.is_buffered)
            else:
                if request.is_wildcard and request.kind == "receive":
                    operation.key = self._next_key(rank, "receive")
                    self._counts[rank, "receive"] += 1
                self._messages.receive(operation)
            if not isinstance(request, Receive) or request.kind == "receive":
                self._idle_polls = self._waits.idle_polls = 0
        self._attached.complete_flushes()

    def wait(
        self,
        rank: int,
        label: Label,
        requests: Sequence[tuple[int, Request]],
        numbers: Sequence[int],
        until: str,
        is_poll: bool,
    ) -> dict[int, Outcome]:
        """Start `requests`, then wait until "all", "any" or "some" of `numbers` are complete."""
        self.start(rank, requests)
        self._requests += 1
        known = self.operations[rank]
        if any(number not in known for number in numbers):
            raise LeakError(f"{label[0]} was given a request of an earlier test, which has failed")
        deadline = self._requests + _MOST_REQUESTS_DURING_A_POLL if is_poll else None
        operations = [known[number] for number in numbers]
        wait = _Wait(rank, label, operations, "all" if len(numbers) == 1 else until, deadline)
        self._waiting[wait] = None
        try:
            self.ranks[rank].wait_until(
                lambda: self._is_over(wait), f"waits in {label[1]}", label[2]
            )
            if wait.error is not None:
                raise wait.error
        except CollectiveError:
            for operation in operations:
                self._abandon(operation)
            raise
        finally:
            del self._waiting[wait]
        if wait.until == "all" and not wait.stuck:  # even if the poll was about to end
            wait.chosen = operations
        outcomes = {}
        for operation in wait.chosen or ():
            assert operation.outcome is not None
            outcomes[operation.number] = operation.outcome
            self._causes[rank] |= operation.causes
            if self._waits.clocks is not None:
                self._waits.clocks.complete(rank, operation.stamp)
            known.pop(operation.number, None)
        for number, _ in () if outcomes else requests:  # a probe that has found nothing
            self._abandon(known[number])
        return outcomes

    def allow_leaks(self, rank: int) -> None:
        self._allows_leaks = True

    def cancel(self, rank: int, number: int) -> None:
        operation = self.operations[rank].get(number)
        if operation is not None and operation.is_pending and self._messages.withdraw(operation):
            operation.outcome = Outcome(is_cancelled=True)
            self._attached.complete_flushes()

    def free(self, rank: int, number: int, keeps_outcome: bool) -> None:
        operation = self.operations[rank].pop(number, None)
        if operation is not None and keeps_outcome:
            self._freed[rank, number] = operation

    def collect(self, rank: int, numbers: Sequence[int]) -> dict[int, Outcome]:
        """The outcomes that freed receives have so far."""
        found = {n: outcome for n in numbers if (outcome := self._freed[rank, n].outcome)}
        for number in found:
            del self._freed[rank, number]
        return found

    def hold_next_receive(self, rank: int, is_on: bool) -> int:
        """Make the rank's next `Communicator` receive one from any source, and give its number."""
        key = self._next_key(rank, "receive")
        self._counts[key[:2]] += is_on

        def hold(post: Post) -> None:
            self._held[key] = HeldReceive(key, post)

        self.ranks[rank].hold_receive = hold if is_on else None
        return key[2]

    def source_of(self, rank: int, number: int) -> int | None:
        return self._sources.get((rank, "receive", number))

    def extend(self, rank: int, extension: Callable[..., Any], *arguments: Any) -> Any:
        """Run a function beside the service, as the pytest plugin does between tests."""
        return extension(self, rank, *arguments)

    def finish(self, rank: int) -> None:
        """The rank will make no more calls. Raise what it leaves undone."""
        self._finished.add(rank)
        if self._waits.dead:
            return
        if leak := self.find_leak(list(self.operations[rank].values()), self._finished):
            raise leak

    # What the runtime asks for.

    def advance(self) -> bool:
        """Called when no rank can run. Make one choice, or end the polls. False if stuck."""
        if not self._waiting and not self._held:
            return False
        if self._choose() or self._fail_waits_for_failed_ranks():
            self._idle_polls = 0
            return True
        polls = [w for w in self._waiting if w.deadline is not None and w.chosen is None]
        if not polls:
            return False
        has_absent = self._waits.scheduler.engine.has_absent_tasks()
        self._idle_polls = 0 if has_absent else self._idle_polls + len(polls)
        if self._idle_polls > _IDLE_POLLS_TO_RELAX * len(polls) and self.relax():
            return True
        if self._idle_polls > MOST_IDLE_POLLS:
            return False
        for wait in polls:
            wait.chosen = []
        return True

    def relax(self) -> bool:
        """Stop following the plan, if that allows a choice to be made."""
        if self.plan.was_relaxed or not any(options for _, options, _ in self._open_choices()):
            return False
        self.plan.was_relaxed = True
        return True

    def diagnose(self, standings: dict[int, Standing]) -> DeadlockError:
        self._idle_polls = 0
        for rank, standing in standings.items():
            if standing == Returned(None) and rank in self._last_calls:
                standings[rank] = Returned(reports.as_call(self._last_calls[rank]))
        standings.update(self.between_phases)
        stuck: list[Operation] = []
        for wait in reversed(self._waiting):
            if wait.stuck:
                stuck += wait.stuck
                standings[wait.rank] = reports.blocked_in(wait.label, wait.stuck, self._needs(wait))
        if not stuck:
            return deadlock_error(standings)
        return reports.deadlock(standings, stuck, self._messages.undelivered())

    def notes(self) -> list[str]:
        """The warnings to show after a run that has not failed."""
        self.mark_late_requests()
        notes, self._warnings = self._warnings, []
        if not self.plan.is_searching and (choices := self.plan.open_choices):
            notes.append(reports.had_choices(choices))
        return notes

    def undelivered(self) -> list[Operation]:
        return self._messages.undelivered()

    def find_leak(
        self, operations: list[Operation], gone: set[int], spared: Container[object] = ()
    ) -> LeakError | None:
        """For `operations` that are still open, and messages between ranks that are `gone`."""
        operations = [each for each in operations if not (each.outcome or SENT).is_cancelled]
        at_exit = [each for each in operations if getattr(each.request, "mode", "") == "at exit"]
        operations = [each for each in operations if each not in at_exit]
        if operations and not self._allows_leaks:
            return reports.open_requests(operations)
        left = [
            m
            for m in self._messages.undelivered()
            if {m.rank, m.request.dest} <= gone and m not in spared
        ]
        for message in left:
            self._messages.discard(message)
        if self._allows_leaks:
            return None
        if lost := [message for message in left if message.request.mode != "at exit"]:
            return reports.lost_messages(lost)
        if left:
            self._warnings.append(reports.messages_at_exit(left))
        return None

    def mark_late_requests(self) -> None:
        for choice, operation in self._passed_over:
            if operation.outcome is not None and not operation.causes & choice.bit:
                choice.has_late_option = True

    def _send(self, message: Operation) -> None:
        request: Send = message.request
        mode = request.mode
        if request.reservation is not None and (overflow := self._attached.reserve(message)):
            message.is_pending, message.outcome = False, Outcome(fault=("ERR_BUFFER", overflow))
            return
        if mode in ("buffered", "eager", "at exit") or (
            mode == "standard" and self.plan.is_buffered
        ):
            message.outcome = SENT
        for choice, receive in self._wildcard_choices.get(request.dest, ()):
            if message.rank not in choice.options and not message.causes & choice.bit:
                is_here = receive.context == request.context
                choice.has_late_option |= is_here and accepts(receive, message)
        self._messages.send(message)

    def _is_over(self, wait: _Wait) -> bool:
        if wait.chosen is None:
            if wait.until == "all" and all(each.outcome is not None for each in wait.operations):
                wait.chosen = wait.operations
            elif wait.deadline is not None and self._requests > wait.deadline:
                wait.chosen = []
        return wait.chosen is not None

    def _next_key(self, rank: int, kind: str) -> Key:
        return rank, kind, self._counts[rank, kind]

    def _open_choices(self) -> Iterator[tuple[Key, list[int], Operation | _Wait | HeldReceive]]:
        for key, held in sorted(self._held.items()):
            if not held.post.is_done:
                yield key, held.senders(), held
        for receive in sorted(self._messages.wildcards, key=lambda each: each.rank):
            key = receive.key or self._next_key(receive.rank, "probe")
            yield key, list(self._messages.candidates(receive)[0]), receive
        for wait in sorted(self._waiting, key=lambda each: each.rank):
            if wait.until != "all" and wait.chosen is None:
                done = [i for i, each in enumerate(wait.operations) if each.outcome is not None]
                yield self._next_key(wait.rank, "any"), done, wait

    def _choose(self) -> bool:
        plan, found = self.plan, None
        for key, options, subject in self._open_choices():
            if plan.allowed(key, options):
                if key in plan.required or not plan.required:
                    found = key, options, subject
                    break
                found = found or (key, options, subject)
        if found is None:
            return False
        key, options, subject = found
        if key[1] != "receive":
            self._counts[key[:2]] += 1
        if isinstance(subject, HeldReceive):
            choice = plan.choose(key, subject.row, options)
            # Causality is not tracked through Communicator calls, so assume a later sender.
            peers = len(subject.post.channel.world_ranks) - 1
            choice.has_late_option = plan.is_searching and len(options) < peers
            self._sources[key] = self._held.pop(key).release(choice.taken)
            return True
        if isinstance(subject, Operation):
            messages, is_held_up = self._messages.candidates(subject)
            choice = plan.choose(key, subject.row, options)
            choice.has_late_option = is_held_up
            subject.causes |= choice.bit
            if choice.bit:
                self._wildcard_choices[subject.rank].append((choice, subject.request))
            self._messages.choose(subject, messages[choice.taken])
            self._attached.complete_flushes()
            return True
        choice = plan.choose(key, subject.label[1:], options)
        self._causes[subject.rank] |= choice.bit
        if choice.bit:
            self._passed_over += [(choice, operation) for operation in subject.stuck]
        takes_all = subject.until == "some" and not plan.is_searching
        subject.chosen = [subject.operations[i] for i in (options if takes_all else [choice.taken])]
        return True

    def _needs(self, wait: _Wait) -> tuple[int, ...]:
        needs: dict[int, None] = {}
        for operation in wait.stuck:
            request = operation.request
            if isinstance(request, Collective):
                peers = self._collectives.absent(operation)
            elif isinstance(request, Send):
                peers = (request.dest,)
            elif isinstance(request, Flush):
                peers = tuple(each.request.dest for each in self._attached.awaited_by(operation))
            else:
                peers = tuple(r for r in request.senders if r != wait.rank) or request.senders
            needs.update(dict.fromkeys(peers))
        return tuple(needs)

    def _fail_waits_for_failed_ranks(self) -> bool:
        """End the waits that need a rank which has failed."""
        failures = self.failures | {r: f for r in self._waits.dead if (f := self.ranks[r].failure)}
        has_failed = False
        for wait in self._waiting if failures else ():
            lost = [failures[rank] for rank in self._needs(wait) if rank in failures]
            if lost and wait.chosen is None:
                wait.error = peer_lost_error(lost[0], wait.rank, wait.label[1:], self._waits.lost)
                wait.chosen, has_failed = [], True
        return has_failed

    def _abandon(self, operation: Operation) -> None:
        self.operations[operation.rank].pop(operation.number, None)
        if operation.is_pending:
            is_collective = isinstance(operation.request, Collective)
            (self._collectives if is_collective else self._messages).withdraw(operation)
