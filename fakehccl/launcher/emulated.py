"""Runs a script on process ranks, with this process as their supervisor."""

from __future__ import annotations

import gc
import math
import os
import pickle
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from collectives._diagnostics.callsite import format_site, source_text
from collectives._diagnostics.format import add_note
from fakehccl.emulation.settings import MOST_RANKS
from fakehccl.hccl.cluster import Cluster
from fakehccl.jobs import coverage
from fakehccl.jobs.console import STDERR
from fakehccl.jobs.environment import LOOPBACK, free_port, hash_seeds, job_variables
from fakehccl.jobs.forked.group import Child, Output, RankGroup, make_order
from fakehccl.jobs.forked.rank import Order
from fakehccl.jobs.forked.template import Template
from fakehccl.jobs.outcome import Failure, Stop
from fakehccl.jobs.processes import UNWIND, adopt_orphans, kill_descendants
from fakehccl.jobs.stacks import take_stacks, whereabouts
from fakehccl.launcher.imports import read_imports
from fakehccl.launcher.launch import LaunchSession
from fakehccl.launcher.options import LaunchOptions
from fakehccl.launcher.rank import ScriptAlone, ScriptRank
from fakehccl.runtime.compute_threads import one_thread_variables
from fakehccl.runtime.engines.process.link import SocketLink
from fakehccl.runtime.timeouts import SECONDS_TO_UNWIND

__tracebackhide__ = True


def run_emulated(options: LaunchOptions) -> int:
    """Run the job, and give its exit status."""
    launch = LaunchSession(options)
    adopt_orphans()
    try:
        return launch.run(partial(_run, launch))
    finally:
        kill_descendants()  # of a template that was itself killed
        gc.freeze()  # the process is about to end, and need not collect its garbage first


def _run(launch: LaunchSession, folder: str) -> int:
    with ExitStack() as stack:
        job = _EmulatedJob(launch, stack)
        return _LoneScriptJob(job).run() if launch.options.size is None else job.run_script(folder)


def check_size(size: int) -> None:
    if size > (most := MOST_RANKS["process"]):
        raise ValueError(
            f"{size:,} ranks are too many: a script gets a process for each, and the limit is "
            f"{most:,}. For more, call fakehccl.run(fn, size, engine='greenlet')"
        )


class _EmulatedJob:
    def __init__(self, launch: LaunchSession, stack: ExitStack) -> None:
        self.launch, self.stack = launch, stack
        self.options, self.supervisor = launch.options, launch.supervisor
        self.path = [self.options.script.import_root, *sys.path[0 if sys.flags.safe_path else 1 :]]
        self._imports = read_imports(self.options.script)
        self._hash_seeds = hash_seeds(self.options.seed)
        self._templates: list[Template] = []
        self.supervisor.handlers.update(input=self._read_input, coverage=coverage.merge)

    def templates(self, size: int) -> list[Template]:
        """One for each hash seed that `size` ranks need. They load side by side."""
        for seed in self._hash_seeds[len(self._templates) : size]:
            modules = [ScriptRank.__module__, *self._imports.shared]
            template = Template.start(modules, self.path, _hashing(seed), self.options.device)
            self._templates.append(self.adopt(template))
        return self._templates

    def adopt(self, template: Template) -> Template:
        self.stack.callback(template.close)
        template.attach(self.supervisor)
        return template

    def order(self, program: object) -> Order:
        variables = one_thread_variables() | _hashing(self._hash_seeds[0])
        is_shuffled = self.options.seed is not None
        order = make_order(0, pickle.dumps(program), variables, is_shuffled=is_shuffled)
        return order._replace(path=self.path)

    def run_script(self, folder: str) -> int:
        options = self.options
        cluster = Cluster.describe(options.size, options.table, options.chip, options.waived)
        templates = self.templates(cluster.size)
        table_file = options.table_file or Path(folder, "rank_table.json")
        if options.table_file is None:
            cluster.table.save(table_file)
        master = LOOPBACK, free_port()
        order = self.order(ScriptRank(options, self._imports.leading))

        def variables(rank: int) -> dict[str, str]:
            return job_variables(rank, cluster, table_file, master)

        run = partial(self.run_ranks, cluster.size, order, templates, variables)
        if not options.explore and options.replay is None:
            return run()
        from fakehccl.search.script import explore_script

        return explore_script(self.launch, lambda to, call: run(output=to, on_failure=call))

    def run_ranks(
        self,
        size: int,
        order: Order,
        templates: Sequence[Template],
        variables: Callable[[int], dict[str, str]] = lambda rank: {},
        extras: Sequence[int] = (),
        on_start: Callable[[list[int]], object] = lambda pids: None,
        output: Output | None = None,
        on_failure: Callable[[], object] = lambda: None,
    ) -> int:
        """Give the status of these ranks, having reported any failure."""
        options, launch = self.options, self.launch
        group = RankGroup(
            self.supervisor,
            output or launch.console,
            size,
            options.seed,
            options.script.user_code(),
        )
        has_one_stream = os.path.sameopenfile(1, 2)
        try:
            with open(os.devnull, "rb") as nothing:
                for rank in range(size):
                    which = rank % len(templates)
                    seed = _hashing(self._hash_seeds[which])
                    own = order._replace(rank=rank, environ=order.environ | seed | variables(rank))
                    stdin = nothing.fileno() if rank else 0
                    group.start(templates[which], own, stdin, extras, has_one_stream=has_one_stream)
            launch.has_run_ranks = True
            on_start([child.pid or 0 for child in group.children])
            group.engine.run_world()
            group.wait_for_exits()
        finally:
            group.close()
            for note in group.engine.world.notes():
                launch.console.say_once(note)
            if self.supervisor.failures:
                on_failure()
            status = launch.report_failures(size)
            if (stop := self.supervisor.stop) is not None:
                stop.status = stop.status or status
        return status

    def _read_input(self, rank: int, child: Child, ticket: int, size: int) -> None:
        def deliver(data: bytes) -> None:
            child.answer(ticket, data)
            child.is_reading_input = False

        child.is_reading_input = ticket < 0  # a thread that waits for input holds up nobody
        self.launch.console.read(rank, size, deliver)


def _hashing(seed: str) -> dict[str, str]:
    return {"PYTHONHASHSEED": seed}


class _LoneScriptJob:
    """Without `-n`: watches the one process, and starts the ranks that it asks for."""

    def __init__(self, job: _EmulatedJob) -> None:
        self._job, self._supervisor = job, job.supervisor
        self._child = Child(job.supervisor, self._hear)
        job.stack.callback(self._child.close)
        self._spawns: deque[tuple[int, int, Order, list[int]]] = deque()
        self._join: tuple[int, float] | None = None
        self._is_running_ranks = False
        self._ranks_status = 0
        self._has_spawned = False
        self._failure: Failure | None = None

    def run(self) -> int:
        job, child, supervisor = self._job, self._child, self._supervisor
        child.start(job.templates(1)[0], job.order(ScriptAlone(job.options)), [0, 1, 2])
        job.launch.has_run_ranks = True
        supervisor.on_look = self._answer_join
        try:
            while child.is_alive:
                supervisor.listen_until(lambda: self._spawns or not child.is_alive)
                while self._spawns:
                    self._spawn(*self._spawns.popleft())
        except Stop as stop:
            self._stop_script(stop)
            raise
        if self._failure is not None:
            return self._failure.status
        if child.returncode:
            failure = Failure.of_process(0, child.returncode)
            job.launch.console.say(f"the script {failure.summary}")
            return failure.status
        if job.options.backend == "mpi" and not self._has_spawned:
            raise ValueError(
                "--backend mpi needs the number of ranks, as the script spawned none; "
                "give -n, or --rank-table"
            )
        return self._ranks_status

    def _spawn(self, ticket: int, size: int, order: Order, descriptors: list[int]) -> None:
        job, options = self._job, self._job.options
        try:
            check_size(Cluster.describe(size, None, options.chip, options.waived).size)
        except (TypeError, ValueError) as error:
            self._child.answer(ticket, None, error)
            return
        is_fork = order.program is None
        templates = [job.adopt(Template(SocketLink.over(descriptors.pop())))] if is_fork else None
        self._is_running_ranks = self._has_spawned = True
        on_start = partial(self._on_start, ticket, descriptors)
        if options.backend == "mpi":
            from fakehccl.launcher.mpi.spawn import run_spawned

            status = run_spawned(job.launch, size, order, descriptors, on_start)
        else:
            templates = templates or job.templates(size)
            status = job.run_ranks(size, order, templates, extras=descriptors, on_start=on_start)
        self._is_running_ranks, self._ranks_status = False, status
        self._answer_join()

    def _on_start(self, ticket: int, descriptors: list[int], pids: list[int]) -> None:
        for descriptor in descriptors:
            os.close(descriptor)
        self._child.answer(ticket, pids)

    def _answer_join(self) -> None:
        if self._join is not None:
            ticket, deadline = self._join
            if not self._is_running_ranks or time.monotonic() > deadline:
                self._join = None
                self._child.answer(ticket, None if self._is_running_ranks else self._ranks_status)

    def _hear(self, message: tuple[Any, ...]) -> None:
        ticket, _, kind, *details = message
        if kind == "spawn":
            size, order, count = details
            self._spawns.append((ticket, size, order, self._child.link.take_descriptors(count)))
        elif kind == "join":
            self._join = ticket, time.monotonic() + (math.inf if details[0] is None else details[0])
        elif kind == "failed" and self._supervisor.stop is None:
            self._failure = details[0]
            self._job.launch.console.write(
                None, STDERR, details[0].details.encode(errors="replace")
            )
        elif kind in self._supervisor.handlers:
            self._supervisor.handlers[kind](None, *details)

    def _stop_script(self, stop: Stop) -> None:
        child = self._child
        if child.pid is not None and child.is_alive:
            stacks = take_stacks({child.pid: child.stacks})[child.pid]
            if found := whereabouts(stacks, self._job.options.script.user_code()):
                site = found.site
                add_note(stop, f"The script was at {format_site(site)}  {source_text(site)}")
        child.signal(UNWIND)
        self._supervisor.listen_until(lambda: not child.is_alive, SECONDS_TO_UNWIND)
