"""Records calls, and writes and reads the trace file."""
