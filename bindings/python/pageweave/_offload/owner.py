"""Loading the C++ owner, which takes over from the two pack hooks here."""

import ctypes
import functools
from ctypes import c_char_p, c_int, c_size_t, c_ssize_t, c_uint64, c_void_p

import torch

from .. import _adapter
from .._library import Signatures, declare
from .._patches import table
from .._patches.applying import Patcher, apply
from .plain_copies import Saved, watch_replaced_data

# Autograd calls these only where there is no owner. Otherwise they just mark a block.
CHECKPOINT, ACTIVATIONS = functools.partial(Saved), functools.partial(Saved)

_SIGNATURES: Signatures = {
    "pageweave_offload_install": (c_char_p, c_void_p, c_void_p, c_ssize_t),
    "pageweave_offload_when_needed": (None,),
    "pageweave_offload_saves_seen": (c_uint64,),
    "pageweave_offload_open": (c_char_p, c_int),
    "pageweave_offload_begin": (None,),
    "pageweave_offload_start": (c_char_p, c_void_p, c_void_p),
    "pageweave_offload_finish": (c_char_p, c_void_p, c_size_t),
}


def _install(patcher: Patcher) -> None:
    install = declare(patcher.unit, _SIGNATURES).pageweave_offload_install
    weak_list = torch.UntypedStorage.__weakrefoffset__
    _adapter.check(install(id(CHECKPOINT), id(ACTIVATIONS), weak_list))


@functools.cache
def load() -> ctypes.CDLL | None:
    """None if there can be no owner, which is said once."""
    if torch.version.cuda and apply(table.OVERLAP, _install):
        return _adapter.load("offload")
    if torch.version.cuda:
        watch_replaced_data()
    return None
