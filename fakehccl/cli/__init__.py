"""The `fakehccl` command: a module for each subcommand."""
