"""Finds the pointers through which a loaded ELF library calls its own exported functions.

Such a call goes through a slot of the library's global offset table, which the dynamic linker
fills and leaves writable. Writing another address there redirects the call. No code is changed.
"""

import ctypes
import mmap
import re
from collections.abc import Iterator

import numpy as np

_SECTION = np.dtype(
    [("name", "<u4"), ("before", "V20"), ("offset", "<u8"), ("size", "<u8"), ("after", "V24")]
)
_SYMBOL = np.dtype([("name", "<u4"), ("rest", "V20")])
_RELOCATION = np.dtype([("slot", "<u8"), ("type", "<u4"), ("symbol", "<u4"), ("addend", "<i8")])


def call_slots(library: ctypes.CDLL, pattern: bytes) -> Iterator[tuple[re.Match[bytes], int]]:
    """For each function whose mangled name matches in full: the match, and its slot's address."""
    # glibc's handle is the library's `link_map`, which starts with the address it is loaded at.
    base = ctypes.c_size_t.from_address(library._handle).value
    sections = _read_sections(library._name, (b".dynstr", b".dynsym", b".rela.plt"))
    relocations = np.frombuffer(sections[b".rela.plt"], _RELOCATION)
    starts = np.frombuffer(sections[b".dynsym"], _SYMBOL)["name"][relocations["symbol"]]
    for match in re.finditer(pattern + b"\0", sections[b".dynstr"]):
        for slot in relocations["slot"][starts == match.start()]:
            yield match, base + int(slot)


def _read_sections(path: str, wanted: tuple[bytes, ...]) -> dict[bytes, bytes]:
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        start = int.from_bytes(data[40:48], "little")
        count, index_of_names = np.frombuffer(data[60:64], "<u2").tolist()
        headers = np.frombuffer(data[start : start + count * 64], _SECTION)
        places = headers[["name", "offset", "size"]].tolist()
        _, offset, size = places[index_of_names]
        names = data[offset : offset + size]
        return {
            name: data[offset : offset + size]
            for place, offset, size in places
            if (name := names[place : names.index(b"\0", place)]) in wanted
        }
