"""Emulated ranks in one process, behind an HCCL-like face."""
