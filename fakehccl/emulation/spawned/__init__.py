"""Emulates the ranks that a test starts by itself, with `multiprocessing` or on top of it.

The processes are really started, so their exit codes, pipes and tracebacks reach the test just as
they would without us. But nobody knows that a process is a rank, or of how many, until it calls
`init_process_group`. So `parent` gives every new process a socket to one `hub`. A process that
turns out to be a rank (`child`) registers on that socket. Once a whole world has registered, the
hub forks a `supervisor` for it, which runs the process engine.
"""
