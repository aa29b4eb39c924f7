"""Paddle's process group, served by a Communicator."""
