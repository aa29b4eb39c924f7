"""Runs a script on real gloo processes, as the reference for ours."""

import os
import runpy
import sys


def torchrun(size):
    """The command, up to the script. Each process starts in this file."""
    from benchmarks.torch_ranks import torchrun as plain

    return [*plain(size), __file__]


if __name__ == "__main__":
    del sys.argv[0]
    sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")
    sys.stdout.flush()
    os._exit(0)  # gloo now and then aborts as Python exits
