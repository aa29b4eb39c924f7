"""The predefined datatypes, with the sizes that this machine's C compiler gives them."""

import numpy as np

from fakehccl.adapters.mpi4py.data.datatypes import BY_CODE, DATATYPE_NULL, Datatype, TypeState
from fakehccl.adapters.mpi4py.data.typemaps import TypeMap
from fakehccl.adapters.mpi4py.handles import PREDEFINED
from fakehccl.runtime.mpi.signatures import RAW

# By numpy's code. The first of each is what a buffer with that code is taken to hold.
_BASIC = {
    "?": "C_BOOL CXX_BOOL",
    "c": "CHAR CHARACTER",
    "U": "WCHAR",
    "b": "SIGNED_CHAR INT8_T INTEGER1",
    "h": "SHORT INT16_T INTEGER2",
    "i": "INT INT32_T INTEGER INTEGER4 LOGICAL",
    "l": "LONG INT64_T INTEGER8",
    "q": "LONG_LONG",
    "p": "AINT OFFSET COUNT",
    "B": "UNSIGNED_CHAR UINT8_T BYTE PACKED",
    "H": "UNSIGNED_SHORT UINT16_T",
    "I": "UNSIGNED UINT32_T",
    "L": "UNSIGNED_LONG UINT64_T",
    "Q": "UNSIGNED_LONG_LONG",
    "e": "FLOAT16_T",
    "f": "FLOAT REAL REAL4",
    "d": "DOUBLE DOUBLE_PRECISION REAL8",
    "g": "LONG_DOUBLE",
    "F": "C_FLOAT_COMPLEX CXX_FLOAT_COMPLEX COMPLEX COMPLEX8",
    "D": "C_DOUBLE_COMPLEX CXX_DOUBLE_COMPLEX DOUBLE_COMPLEX COMPLEX16",
    "G": "C_LONG_DOUBLE_COMPLEX CXX_LONG_DOUBLE_COMPLEX",
}
_ALIASES = """UNSIGNED_INT=UNSIGNED SIGNED_SHORT=SHORT SIGNED_INT=INT SIGNED_LONG=LONG
    SIGNED_LONG_LONG=LONG_LONG BOOL=C_BOOL SINT8_T=INT8_T SINT16_T=INT16_T SINT32_T=INT32_T
    SINT64_T=INT64_T FLOAT32_T=FLOAT FLOAT64_T=DOUBLE C_COMPLEX=C_FLOAT_COMPLEX TWOINT=INT_INT
    F_BOOL=LOGICAL F_INT=INTEGER F_FLOAT=REAL F_DOUBLE=DOUBLE_PRECISION F_COMPLEX=COMPLEX
    F_FLOAT_COMPLEX=COMPLEX F_DOUBLE_COMPLEX=DOUBLE_COMPLEX"""
# Optional in MPI, and null in common builds.
_ABSENT = """BFLOAT16_T LOGICAL1 LOGICAL2 LOGICAL4 LOGICAL8 LOGICAL16 INTEGER16 REAL2 REAL16
    COMPLEX4 COMPLEX32"""
_OTHER_CODES = """Zf=C_FLOAT_COMPLEX Zd=C_DOUBLE_COMPLEX Zg=C_LONG_DOUBLE_COMPLEX i1=INT8_T
    i2=INT16_T i4=INT32_T i8=INT64_T u1=UINT8_T u2=UINT16_T u4=UINT32_T u8=UINT64_T n=COUNT
    N=UNSIGNED_LONG P=UNSIGNED_LONG S=CHAR s=CHAR 1s=CHAR U1=WCHAR u=WCHAR w=WCHAR 1w=WCHAR
    M=INT64_T m=INT64_T M8=INT64_T m8=INT64_T"""


def _define(name: str, typemap: TypeMap, char: str | None) -> None:
    state = TypeState(typemap, "NAMED", None, {})
    state.name, state.char = f"MPI_{name}", char
    Datatype._define(name, state)


def _define_all() -> None:
    for char, names in _BASIC.items():
        code = "U4" if char == "U" else np.dtype(char).str[1:]
        for name in names.split():
            _define(name, TypeMap.basic(RAW if name in ("BYTE", "PACKED") else code), char)
        BY_CODE[char] = BY_CODE[code] = PREDEFINED[names.split()[0]]
    index = PREDEFINED["INT"]._map
    for name in ("SHORT", "INT", "LONG", "FLOAT", "DOUBLE", "LONG_DOUBLE"):
        value = PREDEFINED[name]._map
        pieces = [value.block(1), index.block(1, max(value.size, index.size))]
        _define(f"{name}_INT", TypeMap(pieces, pads=True), None)
    for table, pairs in ((PREDEFINED, _ALIASES), (BY_CODE, _OTHER_CODES)):
        table.update({key: PREDEFINED[name] for key, name in (p.split("=") for p in pairs.split())})
    PREDEFINED.update(dict.fromkeys(_ABSENT.split(), DATATYPE_NULL))


_define_all()
BYTE: Datatype = PREDEFINED["BYTE"]
