"""A real kernel on a raw address: it checks that each word holds one value, and adds 1 to it."""

import functools
import struct

from ..problems import require
from . import driver
from .driver import launch


@functools.cache
def _mismatches() -> int:
    count = driver.get("cuMemAlloc_v2", 4)
    driver.write(count, bytes(4))
    return count


def filled(size: int, value: int) -> bytes:
    return struct.pack("I", value) * (size // 4)


def advance(address: int, size: int, value: int) -> None:
    """Launches on the default stream, and does not wait."""
    launch("advance", size // 4, 0, address, value, _mismatches())


def require_no_mismatch(otherwise: str) -> None:
    """Waits for all launches so far."""
    require(not driver.read_word(_mismatches()), otherwise)
