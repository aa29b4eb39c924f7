"""One interface for collective communication, with pluggable backends."""
