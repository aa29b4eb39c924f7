"""How long ranks get for each step of failing and ending, in seconds, from every entry point."""

SECONDS_AFTER_FAILURE = 5.0
"""For the other ranks to notice that one has failed, and to clean up."""

SECONDS_TO_UNWIND = 2.0
"""For an interrupted rank to run its `finally` blocks."""

SECONDS_TO_ANSWER = 5.0
"""For a process of ours to act on a signal."""

SECONDS_OF_QUIET = 3.0
"""With no call and no thread at work, before ranks that have other threads count as deadlocked."""

MOST_SECONDS_OF_WORK = 60.0
"""How long such threads can put off that verdict by working, since one may spin for ever."""
