import socket
import sys

from tests.support.mpi import run_to_end


def fakehccl_run(*argv, **options):
    return run_to_end([sys.executable, "-m", "fakehccl", "run", *map(str, argv)], **options)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
