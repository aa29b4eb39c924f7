"""Runs a script as every rank of a job, emulated or under MPI."""
