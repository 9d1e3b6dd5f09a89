"""Pinning host memory, and copying between it and the GPU."""

import contextlib
import ctypes
from ctypes import byref, c_void_p
from typing import Any

from ... import _library
from ..problems import DriverError, RefusedError, require
from . import driver
from .driver import MIB, call, get, new_stream, noise, seconds

_COPY = 32 * MIB
# WSL caps pinning at up to 2 GB. Pinning to exhaustion can leave a machine unable to pin at all.
_PIN_STEP, _MOST_PINNED = 64 * MIB, 2304 * MIB


def pin_up_to(bound: int, size: int) -> list[int]:
    """Blocks of that size, until the bound is reached or the driver refuses.

    Any error is a refusal, as it is to pageweave. A fault shows at the probe's end.
    """
    pins: list[int] = []
    with contextlib.suppress(DriverError):
        while len(pins) * size < bound:
            pins.append(get("cuMemHostAlloc", size, 0))
    return pins


def copy_rates(kind: str, host: int, size: int) -> dict[str, float]:
    """Rates in GB/s from this host memory to the GPU and back. The data must survive."""
    on_gpu, stream, data = get("cuMemAlloc_v2", size), new_stream(), noise(size)

    def copy(to: int, source: int) -> None:
        call("cuMemcpyAsync", to, source, size, stream)
        call("cuStreamSynchronize", stream)

    def rate(to: int, source: int) -> float:
        return size / 1e9 / min(seconds(copy, to, source) for _ in range(3))

    ctypes.memmove(host, data, size)
    rates = {f"from {kind}": rate(on_gpu, host)}
    ctypes.memset(host, 0, size)
    rates[f"to {kind}"] = rate(host, on_gpu)
    require(ctypes.string_at(host, size) == data, f"copies of {kind} memory changed it")
    return rates


def pageable_copies() -> dict[str, float]:
    return copy_rates("pageable", driver.pageable_memory(_COPY), _COPY)


def _default_pinned_limit() -> int:
    """The library knows the container's share of the RAM, once its host pool has been used."""
    block = c_void_p()
    _library.check(_library.library().pageweave_host_allocate(byref(block), 1))
    _library.library().pageweave_host_release(block)
    _library.empty_host_cache()
    return int(_library.counters()["host"]["pinned_limit"])


def pinning() -> dict[str, Any]:
    bound = min(_MOST_PINNED, _default_pinned_limit() // 2)
    pinned = len(pin_up_to(bound, _PIN_STEP)) * _PIN_STEP
    return {"pinned_bytes": pinned, "capped": pinned < bound}


def pinned_copies() -> dict[str, float]:
    for size in (_COPY, MIB):
        if pins := pin_up_to(size, size):
            return copy_rates("pinned", pins[0], size)
    raise RefusedError("the driver does not pin even 1 MiB")
