"""Ranks as processes: starting, watching and ending them, emulated or under mpiexec."""
