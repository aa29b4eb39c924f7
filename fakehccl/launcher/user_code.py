"""Tells the user's own code, of which each rank has a copy, from libraries, which ranks share."""

import os
import site
import sys
import sysconfig
from pathlib import Path

import collectives
import fakehccl
from fakehccl.launcher.script import Script

FRAMEWORKS = frozenset({"collectives", "fakehccl", "mindspore", "mpi4py", "numpy", "torch"})
"""Libraries even when they are installed in editable mode, or named by `-m`."""


class UserCode:
    """All that is neither in the standard library nor installed; and the script, wherever it is."""

    def __init__(self, script: Script) -> None:
        top = script.name.partition(".")[0]
        is_library = script.is_module and (top in FRAMEWORKS or top in sys.stdlib_module_names)
        self._script = () if is_library else (_as_prefix(script.location),)
        folders = [
            sysconfig.get_path("stdlib"),
            sysconfig.get_path("scripts"),
            *site.getsitepackages(),
            site.getusersitepackages(),
            *collectives.__path__,
            *fakehccl.__path__,
            # `pip install --target` leaves these beside what it installs.
            *(f for f in sys.path if f != script.import_root and any(Path(f).glob("*.dist-info"))),
        ]
        self._libraries = tuple(map(_as_prefix, folders))
        self._verdicts: dict[str, bool] = {}

    def includes(self, path: str) -> bool:
        if path not in self._verdicts:
            prefix = _as_prefix(path)
            is_library = path.startswith("<") or prefix.startswith(self._libraries)
            self._verdicts[path] = prefix.startswith(self._script) or not is_library
        return self._verdicts[path]

    def is_calling(self) -> bool:
        """Whether the function that asks was itself called by the user's code."""
        caller = sys._getframe(1).f_back
        return caller is not None and self.includes(caller.f_code.co_filename)


def _as_prefix(path: str) -> str:
    return os.path.join(os.path.abspath(path), "")
