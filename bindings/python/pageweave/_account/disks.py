"""The free space on the disk that offload uses, or on one that the error could name."""

import contextlib
import ctypes
import fcntl
import os
import tempfile
from collections.abc import Callable
from typing import NamedTuple

from .._file_systems import is_in_ram, is_remote


class Disk(NamedTuple):
    folder: str
    free: int
    capacity: int


# Given the folder in the options, if there is one.
FindDisk = Callable[[str | None], Disk | None]


def _measure(folder: str) -> Disk:
    """It makes the library's own calls, so a folder that the library would refuse has no space."""
    # This is larger than a struct statvfs, whose first fields are all of this type.
    words = (ctypes.c_ulong * 32)()
    with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=folder) as file:
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
        ctypes.CDLL(None).fstatvfs(file.fileno(), words)
    _, unit, blocks, _, available = words[:5]
    return Disk(folder, available * unit, blocks * unit)


def find(named: str | None) -> Disk | None:
    """That of the folder in the options, or else the emptiest of a few usual ones."""
    if named:
        return _measure(named)
    by_device: dict[int, Disk] = {}
    for usual in ("/var/tmp", "~", "."):
        with contextlib.suppress(OSError):
            folder = os.path.abspath(os.path.expanduser(usual))
            can_be_pasted = folder.isprintable() and '"' not in folder
            is_local = not is_in_ram(folder) and not is_remote(folder)
            if can_be_pasted and is_local and (found := _measure(folder)).free:
                by_device.setdefault(os.stat(folder).st_dev, found)
    return max(by_device.values(), key=lambda each: each.free, default=None)
