"""What a change of layout moves, and with which calls. Nothing here communicates."""
