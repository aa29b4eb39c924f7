"""What a process has to itself, and so each emulated rank of a script must have too."""

import builtins
import logging
import os
import sys
from typing import Any, NamedTuple

from fakehccl.runtime.engines.swap import ProcessState

_Variables = dict[bytes, bytes]


class Environ(ProcessState):
    """`os.environ`, and with it what C libraries and child processes see."""

    def capture(self, installed: _Variables | None) -> _Variables:
        # Through the mapping's methods, this would cost several thread switches.
        current: _Variables = os.environ._data  # type: ignore[attr-defined]
        self._current = installed if installed == current else current.copy()
        return self._current

    def install(self, saved: _Variables) -> None:
        for name in self._current.keys() - saved.keys():
            del os.environb[name]
        for name, value in saved.items() - self._current.items():
            os.environb[name] = value


class WorkingDirectory(ProcessState):
    def capture(self, installed: str | None) -> str | None:
        try:
            current = os.getcwd()
        except FileNotFoundError:  # the rank has deleted the folder that it is in
            return None
        return installed if installed == current else current

    def install(self, saved: str | None) -> None:
        if saved is not None and os.path.isdir(saved):
            os.chdir(saved)


class Attributes(ProcessState):
    """What scripts rebind, often on some ranks only, as when they silence all but rank 0."""

    _NAMES = (
        *((sys, name) for name in ("argv", "stdin", "stdout", "stderr", "breakpointhook")),
        (builtins, "print"),
    )

    def capture(self, installed: list[Any] | None) -> list[Any]:
        return [getattr(owner, name) for owner, name in self._NAMES]

    def install(self, saved: list[Any]) -> None:
        for (owner, name), value in zip(self._NAMES, saved, strict=True):
            setattr(owner, name, value)


class _Settings(NamedTuple):
    level: int
    handlers: list[logging.Handler]
    filters: list[Any]
    propagate: bool
    disabled: bool

    @classmethod
    def of(cls, logger: logging.Logger) -> "_Settings":
        handlers, filters = logger.handlers.copy(), logger.filters.copy()
        return cls(logger.level, handlers, filters, logger.propagate, logger.disabled)


class _Logging(NamedTuple):
    disabled_up_to: int
    loggers: dict[logging.Logger, _Settings]


class Loggers(ProcessState):
    """The root logger, and those that the user's code asks for. Libraries' own are shared."""

    def __init__(self) -> None:
        self._untouched: dict[logging.Logger, _Settings] = {}
        self.follow(logging.root)

    def follow(self, logger: logging.Logger) -> None:
        if logger not in self._untouched:
            self._untouched = {**self._untouched, logger: _Settings.of(logger)}

    def initial(self, rank: int, callers: _Logging) -> _Logging:
        return _Logging(logging.NOTSET, {})

    def capture(self, installed: _Logging | None) -> _Logging:
        loggers = {logger: _Settings.of(logger) for logger in self._untouched}
        current = _Logging(logging.root.manager.disable, loggers)
        return installed if installed is not None and installed == current else current

    def install(self, saved: _Logging) -> None:
        levels_change = saved.disabled_up_to != logging.root.manager.disable
        for logger, untouched in self._untouched.items():
            settings = saved.loggers.get(logger, untouched)
            levels_change |= logger.level != settings.level
            logger.level, handlers, filters, logger.propagate, logger.disabled = settings
            logger.handlers, logger.filters = handlers.copy(), filters.copy()
        if levels_change:
            logging.disable(saved.disabled_up_to)  # this also clears every logger's cache
