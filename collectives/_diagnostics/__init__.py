"""Compares the ranks' calls and words what went wrong, alike for every backend."""
