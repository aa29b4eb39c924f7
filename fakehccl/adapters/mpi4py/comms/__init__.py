"""Communicators and their calls."""
