"""The backends that a setting names, as the library's own parser reads them."""

import ctypes
import functools
import os
from typing import NamedTuple


class Backends(NamedTuple):
    """As in setting.h."""

    whole: str
    ours: str
    path: str
    other: str
    mistake: str


class _Text(ctypes.Structure):
    _fields_ = (("start", ctypes.c_void_p), ("length", ctypes.c_size_t))


@functools.cache
def read(setting: str) -> Backends:
    parser = ctypes.CDLL(os.path.join(os.path.dirname(os.path.abspath(__file__)), "libsetting.so"))
    find = parser.pageweave_find_backends
    find.restype, find.argtypes = None, [ctypes.c_char_p, ctypes.POINTER(_Text)]
    encoded, found = os.fsencode(setting), (_Text * len(Backends._fields))()
    find(encoded, found)
    return Backends(*(os.fsdecode(ctypes.string_at(each.start, each.length)) for each in found))
