"""Frameworks' communication layers, built on any Communicator."""
