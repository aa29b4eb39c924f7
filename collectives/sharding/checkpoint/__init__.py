"""Checkpoints that are saved in one layout and loaded in any other."""
