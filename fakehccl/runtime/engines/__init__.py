"""The ways to give each rank a stack of its own. Who runs next is the scheduler's choice."""
