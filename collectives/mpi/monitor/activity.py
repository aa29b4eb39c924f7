"""Tells whether a rank's other threads are at work, and so may yet make a call."""

import sys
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
            has_worked = any(used[t] != self._cpu_seconds.get(t) for t in used if t in others)
            if has_worked or _main_thread_may_go_on(waiting):
                self._worked_at = now
            self._looked_at, self._cpu_seconds = now, used
        return self._worked_at


def _main_thread_may_go_on(waiting: Container[int | None]) -> bool:
    """It sleeps or reads. Joins, futures, queues and events all wait in `threading`."""
    main = threading.main_thread()
    frame = sys._current_frames().get(main.ident or 0)
    if frame is None or main.ident in waiting or not main.is_alive():
        return False
    return frame.f_code.co_filename != threading.__file__
