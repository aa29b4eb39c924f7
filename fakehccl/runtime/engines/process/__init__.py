"""A process for each rank.

The world, its scheduler and its matching stay in one process, the supervisor. There a greenlet
stands for each rank, and makes the calls that the rank's process sends it. So nothing about
matching or diagnosis knows of processes, and a seed gives the same schedule as on threads.

A rank's process runs only between an answer and its next request, which is what "one rank at a
time" means here. Unlike a thread, it can be seen to be asleep. Then it is waiting for something
other than a call, maybe a peer's lock, and the others go on without it until it is heard again.

    link     messages over a socket
    memory   arrays, through shared memory
    remote   the rank's end: a backend whose calls are requests
    proxy    the supervisor's end of one rank
    engine   who is waited for, and for how long
"""
