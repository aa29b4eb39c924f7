"""What the ranks tell each other beside their calls, and the deadlock check built on it."""
