"""Loading libpageweave.so: one copy, the one that the setting names."""

import ctypes
import json
import os
import sys
from typing import Any

from . import _backends, _setting

PACKAGED = os.path.join(os.path.dirname(os.path.abspath(__file__)), "libpageweave.so")

OUT_OF_HOST_MEMORY = 2
_INVALID_ARGUMENT = 3
_loaded: ctypes.CDLL | None = None


def say(message: str) -> None:
    print(f"pageweave: {message}", file=sys.stderr, flush=True)


def path_in(setting: str) -> str:
    named = _backends.read(setting)
    if named.mistake:
        raise ValueError(f"pageweave: '{named.mistake}' is no backend; write backend:pageweave")
    if named.path:
        return os.path.abspath(os.path.expanduser(named.path))
    return _loaded._name if _loaded else PACKAGED


def _open(path: str) -> ctypes.CDLL:
    if not os.path.isfile(path):
        raise ValueError(f"pageweave: there is no library at {path}; `pageweave path` prints one")
    try:
        ours = hasattr(ctypes.CDLL(path), "pageweave_configure")
    except OSError as error:
        raise ValueError(f"pageweave: {path} cannot be loaded as a library: {error}") from None
    if not ours:
        raise ValueError(f"pageweave: {path} is not pageweave's library")
    # Global, so that the adapter binds to this copy and needs no other.
    opened = ctypes.CDLL(path, mode=os.RTLD_GLOBAL)
    opened.pageweave_last_error.restype = ctypes.c_char_p
    opened.pageweave_stats_json.restype = ctypes.c_size_t
    return opened


def load(path: str) -> ctypes.CDLL:
    global _loaded
    if _loaded is None:
        _loaded = _open(path)
    elif os.path.realpath(path) != os.path.realpath(_loaded._name):
        raise ValueError(f"pageweave: {path} cannot be used, since {_loaded._name} already is")
    return _loaded


def library() -> ctypes.CDLL:
    return _loaded or load(path_in(_setting.current()))


def check(status: int) -> None:
    if status:
        kind = ValueError if status == _INVALID_ARGUMENT else RuntimeError
        raise kind(f"pageweave: {os.fsdecode(library().pageweave_last_error())}")


def configure(options: str) -> str:
    """Applies our options, and returns those that are PyTorch's."""
    encoded = os.fsencode(options)
    theirs = ctypes.create_string_buffer(len(encoded) + 1)
    check(library().pageweave_configure(encoded, theirs, ctypes.c_size_t(len(theirs))))
    return os.fsdecode(theirs.value)


def offload_mode() -> str:
    mode = ctypes.c_int()
    check(library().pageweave_get_offload_mode(ctypes.byref(mode)))
    return ("off", "asked", "checkpoints", "auto")[mode.value]


def empty_host_cache() -> None:
    """Gives back the host memory, pinned or not, that holds nothing."""
    check(library().pageweave_host_empty_cache())


def stats() -> dict[str, Any]:
    """Counters for each device in use, the host and offload. docs/interfaces.md lists them."""
    length = 4095
    while True:
        text = ctypes.create_string_buffer(length + 1)
        length = library().pageweave_stats_json(text, ctypes.c_size_t(len(text)))
        if length < len(text):
            break
    result: dict[str, Any] = json.loads(text.value)
    result["devices"] = {int(ordinal): each for ordinal, each in result["devices"].items()}
    return result
