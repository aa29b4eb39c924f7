"""What `fakehccl trace` works out from a trace file."""
