"""Which paths are watched, and under what name."""

from __future__ import annotations

import functools
import os
import re
import site
import sysconfig

_SYSTEM = ("/dev", "/proc", "/sys", "/etc")
_SHARED_MEMORY = "/dev/shm/"  # programs keep ordinary files there
_HOME_CACHES = (".cache", "Library/Caches", ".triton", ".nv", ".config", ".matplotlib", ".paddle")
_CACHE_VARIABLES = (
    "XDG_CACHE_HOME",
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_DATASETS_CACHE",
    "MPLCONFIGDIR",
    "MS_COMPILER_CACHE_PATH",
    "NUMBA_CACHE_DIR",
    "PYTHONPYCACHEPREFIX",
    "TORCH_EXTENSIONS_DIR",
    "TORCH_HOME",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
)
_CACHE_NAMES = re.compile(
    r"/(__pycache__|\.pytest_cache|\.hypothesis|kernel_meta\w*|torchinductor_[^/]*|pymp-[^/]*"
    r"|torch_extensions|torchelastic_[^/]*|\.coverage[^/]*)(/|$)"
)


def watched(path: object, folder_descriptor: int | None = None) -> str | None:
    """The real path, or None for a descriptor, a cache or an installed package."""
    if isinstance(path, int):
        return None
    try:
        name = os.fsdecode(path)  # type: ignore[arg-type]
        if folder_descriptor is not None:
            name = os.path.join(os.readlink(f"/proc/self/fd/{folder_descriptor}"), name)
        if is_ignored(name):  # most are, and resolving links is slow
            return None
        name = os.path.realpath(name)
    except (TypeError, ValueError, OSError):  # the real function will say what is wrong
        return None
    return None if is_ignored(name) else name


def of_descriptor(descriptor: int) -> str:
    """A name for an open file that is the same in every rank."""
    try:
        return os.readlink(f"/proc/self/fd/{descriptor}").removesuffix(" (deleted)")
    except OSError:
        status = os.fstat(descriptor)
        return f"/dev/inode/{status.st_dev}/{status.st_ino}"


def is_ignored(path: str) -> bool:
    folder = f"{path}/"
    if _CACHE_NAMES.search(path) or (
        folder.startswith(_installed()) and not folder.startswith(_SHARED_MEMORY)
    ):
        return True
    return folder.startswith(_caches(*map(os.environ.get, ("HOME", *_CACHE_VARIABLES))))


@functools.cache
def _installed() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    return _as_prefixes([*_SYSTEM, *folders])


@functools.lru_cache(maxsize=4)
def _caches(home: str | None, *named: str | None) -> tuple[str, ...]:
    folders = [os.path.join(home or os.path.expanduser("~"), name) for name in _HOME_CACHES]
    return _as_prefixes([*folders, *filter(None, named)])


def _as_prefixes(folders: list[str]) -> tuple[str, ...]:
    return tuple({os.path.join(form, "") for f in folders for form in (f, os.path.realpath(f))})
