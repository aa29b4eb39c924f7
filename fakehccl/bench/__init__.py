"""`fakehccl bench`: the time and bandwidth of one kind of call, size by size."""
