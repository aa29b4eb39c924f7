"""Finds races on files between emulated ranks, in any one run."""
