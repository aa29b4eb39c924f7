"""What is sent: memory, datatypes, ops and pickles."""
