"""The processes of the process engine: a template forks them, and a supervisor watches them."""
