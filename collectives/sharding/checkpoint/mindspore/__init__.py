"""MindSpore's checkpoints: a folder for each rank, and a strategy file that says who has what."""
