"""The account of memory: bytes by kind, on each GPU, on the host and on the disk."""

import ctypes
from typing import Any

from .. import _library

# In the order of pageweave_kind. A tensor has one of the first six.
KINDS = (
    "weights",
    "gradients",
    "optimizer_state",
    "activations",
    "kv_cache",
    "temporaries",
    "cache",
    "runtime",
    "other_processes",
    "free",
)
TENSOR_KINDS = KINDS[:6]
_HOST, _DISK = -1, -2

Account = dict[str, int]


def _account_of(place: int) -> Account:
    sizes = (ctypes.c_size_t * len(KINDS))()
    _library.library().pageweave_get_account(place, sizes, len(sizes))
    return dict(zip(KINDS, sizes, strict=True))


def name_of(kind: str) -> str:
    return str(_library.library().pageweave_kind_name(KINDS.index(kind)).decode())


def amount(size: float) -> str:
    if size >= 2**30:
        return f"{size / 2**30:,.2f} GiB"
    if size >= 2**20 or not size:
        return f"{size / 2**20:,.0f} MiB"
    return f"{size / 2**10:,.0f} KiB" if size >= 2**10 else f"{size:.0f} bytes"


def as_labelled() -> dict[str, Any]:
    """The counters, and the account by the labels of the last census."""
    found = _library.counters()
    devices = {ordinal: _account_of(ordinal) for ordinal in found["devices"]}
    disk = {"disk": _account_of(_DISK)} if found["offload"]["disk_limit"] else {}
    return found | {"account": {"devices": devices, "host": _account_of(_HOST), **disk}}
