"""The C++ part's functions."""

import ctypes
from ctypes import c_char_p, c_int, c_size_t, c_uint64, c_void_p

import torch

from .. import _adapter
from .._library import Signatures

_SIGNATURES: Signatures = {
    "pageweave_paging_install": (c_char_p,),
    "pageweave_paging_begin_launch": (None, c_uint64),
    "pageweave_paging_end_launch": (None,),
    "pageweave_paging_declare": (c_char_p, c_void_p, c_int),
    "pageweave_paging_created": (None, c_void_p),
    "pageweave_paging_wire": (c_char_p, c_void_p),
    "pageweave_paging_storage": (c_void_p, c_void_p),
    "pageweave_paging_identity": (c_void_p, c_void_p),
    "pageweave_paging_portion": (c_size_t, c_int),
    "pageweave_paging_yield": (c_char_p, c_int),
}

native: ctypes.CDLL
has_failed = False
# Whether any GPU has been short of memory.
has_woken: ctypes.c_bool


def check(reason: bytes | None) -> None:
    if reason:
        is_full = reason.startswith(b"CUDA out of memory")
        raise (torch.cuda.OutOfMemoryError if is_full else RuntimeError)(
            reason.decode(errors="replace")
        )


def install() -> None:
    global native, has_woken
    native = _adapter.load("offload", _SIGNATURES)
    has_woken = ctypes.c_bool.in_dll(native, "pageweave_paging_has_woken")
    check(native.pageweave_paging_install())


def storage_of(value: torch.Tensor | torch.UntypedStorage) -> int | None:
    if isinstance(value, torch.Tensor):
        return native.pageweave_paging_storage(value._cdata)  # type: ignore[no-any-return]
    return int(value._cdata)
