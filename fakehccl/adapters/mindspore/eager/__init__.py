"""Collectives with real values and gradients, in PyNative mode."""
