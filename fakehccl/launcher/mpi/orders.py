"""What the launcher tells every rank, on mpiexec's command line."""

import base64
import dataclasses
import json
import sys
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from fakehccl.launcher.options import LaunchOptions
from fakehccl.launcher.script import Script

RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "PMI_ID")

INPUT_SOCKET = "input"
"""In the launcher's scratch folder. Ranks on its host read standard input through this."""

_LONGEST_WORD = 2**15  # Linux takes 128 KiB in one argument, and far more in all

# Python takes its hash seed only as it starts. So a bare one looks up the rank, and starts another.
_START = (
    "import os, sys; "
    f"rank = int(next(filter(None, map(os.environ.get, {RANK_VARIABLES!r})), 0)); "
    "seeds = sys.argv[1].split(','); "
    "os.environ['PYTHONHASHSEED'] = seeds[rank % len(seeds)]; "
    "main = 'from fakehccl.launcher.mpi.rank import main; main()'; "
    "os.execv(sys.executable, [sys.executable, '-P', '-c', main, str(rank), *sys.argv[2:]])"
)


class Orders(NamedTuple):
    options: LaunchOptions
    host: str
    folder: str
    """The launcher's scratch folder, on that host."""

    def command(self, hash_seeds: Sequence[str]) -> list[str]:
        """The orders are opaque words, as mpiexec gives `:` a meaning."""
        options = dataclasses.asdict(dataclasses.replace(self.options, table=None))
        packed = zlib.compress(json.dumps([options, self.host, self.folder]).encode())
        text = base64.b64encode(packed).decode()
        words = [text[at : at + _LONGEST_WORD] for at in range(0, len(text), _LONGEST_WORD)]
        return [sys.executable, "-P", "-c", _START, ",".join(hash_seeds), *words]

    @classmethod
    def read(cls, words: Sequence[str]) -> "Orders":
        options, host, folder = json.loads(zlib.decompress(base64.b64decode("".join(words))))
        return cls(LaunchOptions(**options | {"script": Script(**options["script"])}), host, folder)
