"""The trace file: Chrome trace JSON that Perfetto opens. docs/timelines.md defines the format."""
