"""Runs a program once for each way in which its messages can match."""
