"""The C++ part's functions."""

import ctypes
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_size_t, c_uint64, c_void_p, py_object
from typing import Any

import torch

from .._library import Signatures, declare

_SIGNATURES: Signatures = {
    "pageweave_paging_trust_writes": (None, c_char_p),
    "pageweave_paging_declare": (c_char_p, c_void_p, c_int),
    "pageweave_paging_created": (None, c_void_p),
    "pageweave_paging_wire": (c_char_p, c_void_p),
    "pageweave_paging_storage": (c_void_p, c_void_p),
    "pageweave_paging_serve_lookups": (c_char_p,),
    "pageweave_paging_unmap_copied_files": (c_char_p, c_void_p, c_void_p),
    "pageweave_paging_portion": (c_size_t, c_int),
    "pageweave_paging_prepare_for_capture": (c_char_p, c_int),
}

unit: ctypes.CDLL
install: Callable[[Callable[..., int]], bytes | None]
# Calls a function as a launch, given a number for its place in the program.
launch: Callable[[int, Callable[[], Any]], Any]
# Whether any GPU has been short of memory.
has_woken: ctypes.c_bool


def connect(loaded: ctypes.CDLL) -> None:
    global unit, has_woken, install, launch
    unit = declare(loaded, _SIGNATURES)
    has_woken = ctypes.c_bool.in_dll(unit, "pageweave_paging_has_woken")
    # These two keep Python's lock.
    launch = ctypes.PYFUNCTYPE(py_object, c_uint64, py_object)(("pageweave_paging_launch", unit))
    install = ctypes.PYFUNCTYPE(c_char_p, py_object)(("pageweave_paging_install", unit))


def storage_of(value: torch.Tensor | torch.UntypedStorage) -> int | None:
    if isinstance(value, torch.Tensor):
        return unit.pageweave_paging_storage(value._cdata)  # type: ignore[no-any-return]
    return int(value._cdata)
