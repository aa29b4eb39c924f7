"""What both backends do for each rank of a script, and what an adapter may ask of them."""

import atexit
import random
import sys
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from collectives.errors import CollectiveError, UnsupportedError
from fakehccl.jobs.outcome import exit_status
from fakehccl.launcher.options import Options
from fakehccl.launcher.user_code import UserCode
from fakehccl.runtime.engines.swap import ProcessState

__tracebackhide__ = True


class _Handler(NamedTuple):
    function: Callable[..., object]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self) -> None:
        self.function(*self.args, **self.kwargs)


_exit_handlers: ContextVar[list[_Handler] | None] = ContextVar("exit_handlers", default=None)


class Launch(ABC):
    """One `fakehccl run`, as this process sees it. The process ends with it."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.backend, self.size, self.seed = options.backend, options.size, options.seed
        self.at_script_end: list[Callable[[], object]] = []
        """Each rank calls these when its script has ended well, before the check for leaks."""
        self.states: list[ProcessState] = []
        """What `start_ranks` is to give each rank its own copy of, besides the launcher's."""
        options.script.prepare_process()
        self.user_code = UserCode(options.script)
        _keep_exit_handlers(self.user_code)

    @abstractmethod
    def say(self, text: str) -> None:
        """Tell the user something, once for the whole job."""

    def start_ranks(self, size: int, body: Callable[[int], object]) -> None:
        """Run `body(rank)` on emulated ranks, each with the script loaded as `spawn` loads it."""
        flags = "-n and --backend mpi" if self.backend == "mpi" else "-n"
        raise UnsupportedError(
            "this script starts its own ranks, but it already runs as one; "
            f"leave out {flags}, and `fakehccl run` runs it once and emulates them"
        )

    def generator_seed(self, rank: int) -> int | None:
        """Where a rank's global generators start. None leaves them to chance, as in any process."""
        if self.seed is None and self.backend == "mpi":
            return None
        return int(random.Random(str(self.seed)).random() * 2**31) + rank

    def run_rank(
        self, rank: int, program: Callable[[], object], on_error: Callable[[BaseException], None]
    ) -> None:
        """Live a process's life. `on_error` hears of a failure before the exit handlers run."""
        if (seed := self.generator_seed(rank)) is not None:
            random.seed(seed)
            np.random.seed(seed)
        handlers: list[_Handler] = []
        _exit_handlers.set(handlers)
        try:
            allow_clean_exit(program)
            _run_exit_handlers(handlers)
            for callback in self.at_script_end:
                callback()
        except BaseException as error:
            on_error(error)
            while handlers:
                with suppress(Exception, SystemExit):  # the first error is the one to report
                    handlers.pop()()
            raise
        finally:
            _exit_handlers.set(None)
            for stream in (sys.stdout, sys.stderr):
                with suppress(AttributeError, ValueError):  # the script may have closed its own
                    stream.flush()


def allow_clean_exit(program: Callable[[], object]) -> None:
    try:
        program()
    except SystemExit as exit:
        if exit_status(exit):
            raise


def _run_exit_handlers(handlers: list[_Handler]) -> None:
    while handlers:
        try:
            handlers.pop()()
        except CollectiveError:
            raise
        except (Exception, SystemExit):  # Python prints these and goes on
            traceback.print_exc()


def _keep_exit_handlers(user_code: UserCode) -> None:
    """The user's `atexit` handlers run as their rank ends, while it can still make calls."""
    register_in_process, unregister_in_process = atexit.register, atexit.unregister

    def register(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        handlers = _exit_handlers.get()
        if handlers is None or not user_code.is_calling():
            return register_in_process(function, *args, **kwargs)
        handlers.append(_Handler(function, args, kwargs))
        return function

    def unregister(function: Any, /) -> None:
        if handlers := _exit_handlers.get():
            handlers[:] = [handler for handler in handlers if handler.function != function]
        unregister_in_process(function)

    atexit.register, atexit.unregister = register, unregister
