"""How a process passes the time until a call completes."""

import os
import time

# Enough to see a quick call through, before the dearer loop that also reads the job's notes.
QUICK_POLLS = 50
# After so many, this core may be what a peer is waiting for.
POLLS_BEFORE_YIELDING = 10
_SECONDS_BEFORE_SLEEPING = 0.01
_LONGEST_SLEEP = 0.005


def pause(waited: float, *, is_moving_data: bool = False) -> None:
    """Give up the core: only for a moment while data moves, since MPI moves it when polled."""
    if is_moving_data or waited < _SECONDS_BEFORE_SLEEPING:
        os.sched_yield()
    else:
        time.sleep(min(waited / 50, _LONGEST_SLEEP))
