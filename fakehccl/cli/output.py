"""Checks the name of a file that a command will write only when its work is done."""

import os


def check_output(flag: str, path: str) -> None:
    """Refuse a path that cannot be written. It creates and changes nothing."""
    folder = os.path.dirname(path) or os.curdir
    if not path or os.path.isdir(path):
        raise ValueError(f"{flag} {path or repr(path)} is not a file's name; give one")
    if not os.path.isdir(folder):
        raise ValueError(f"{flag} {path} cannot be written: there is no folder {folder}; make it")
    if not os.access(path if os.path.exists(path) else folder, os.W_OK):
        raise ValueError(f"{flag} {path} cannot be written: permission denied; choose another")
