"""What is particular to HCCL: named groups, rank tables and the limits of each chip."""
