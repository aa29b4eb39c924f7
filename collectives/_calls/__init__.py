"""The path of a call: its arguments are checked, its arrays arranged, and a backend is asked."""
