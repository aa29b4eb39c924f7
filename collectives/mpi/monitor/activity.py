"""Tells whether a rank's other threads are at work, and so may yet make a call."""

import threading
from collections.abc import Container

_SECONDS_BETWEEN_LOOKS = 0.25


class ThreadActivity:
    def __init__(self) -> None:
        self._looked_at = self._worked_at = float("-inf")
        self._cpu_seconds: dict[int, float] = {}

    def last_work(self, now: float, waiting: Container[int | None]) -> float:
        """When a thread was last seen to use the CPU, leaving out those `waiting` in our calls."""
        if now - self._looked_at > _SECONDS_BETWEEN_LOOKS:
            import psutil  # only programs with threads pay for it

            used = {t.id: t.user_time + t.system_time for t in psutil.Process().threads()}
            others = {t.native_id for t in threading.enumerate() if t.ident not in waiting}
            if any(used[t] != self._cpu_seconds.get(t) for t in used if t in others):
                self._worked_at = now
            self._looked_at, self._cpu_seconds = now, used
        return self._worked_at
