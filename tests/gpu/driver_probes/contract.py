"""Calls that a driver may accept or refuse. Each probe returns result codes by name.

They run on the GPU and on the simulator, which must refuse whatever the GPU refuses. A call
that is accepted must leave the right data.
"""

import ctypes
import functools
import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_uint64

from pageweave.selftest.probes.driver import (
    MIB,
    READ_WRITE,
    call,
    code,
    create,
    get,
    granularity,
    mapped,
    new_stream,
    noise,
    properties,
    read,
    reserve,
)
from pageweave.selftest.probes.pages import map_twice, release_while_mapped
from pageweave.selftest.problems import require


def odd_mappings() -> dict[str, int]:
    page = granularity()
    single, double = create(page), create(2 * page)

    def map_at(address: int, size: int, offset: int, handle: int) -> int:
        return code("cuMemMap", address, size, offset, handle, 0)

    def with_a_hole() -> int:
        address = mapped([single] * 3, page)
        call("cuMemUnmap", address + page, page)
        return address

    # Reservations are adjacent only if the driver takes the hint.
    room = reserve(2 * page)
    call("cuMemAddressFree", room, 2 * page)
    halves = [get("cuMemAddressReserve", page, 0, room + at, 0) for at in (0, page)]
    return {
        "map less than the handle": map_at(reserve(page), page, 0, double),
        "map at an offset": map_at(reserve(page), page, page, double),
        "map over a mapping": map_at(mapped([single], page), page, 0, create(page)),
        "map across reservations": map_at(min(halves), 2 * page, 0, double),
        "map a handle twice": map_twice(),
        "unmap part of a mapping": code("cuMemUnmap", mapped([double], 2 * page), page),
        "unmap two mappings at once": code("cuMemUnmap", mapped([single] * 2, page), 2 * page),
        "unmap over a hole": code("cuMemUnmap", with_a_hole(), 3 * page),
        "grant part of a mapping": code(
            "cuMemSetAccess", mapped([double], 2 * page), page, READ_WRITE, 1
        ),
        "free a mapped reservation": code("cuMemAddressFree", mapped([single], page), page),
        "release a mapped handle": release_while_mapped(),
    }


def odd_pins() -> dict[str, int]:
    memory = mmap.mmap(-1, 4 * MIB, mmap.MAP_PRIVATE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    on_gpu, stream = get("cuMemAlloc_v2", 4 * MIB), new_stream()
    call("cuMemHostRegister_v2", start, MIB, 0)
    call("cuMemHostRegister_v2", start + MIB, MIB, 0)

    def copy(offset: int, size: int) -> int:
        memory[offset : offset + size] = data = noise(size)
        result = code("cuMemcpyHtoDAsync_v2", on_gpu, start + offset, size, stream)
        require(result or read(on_gpu, size) == data, "a copy of registered memory changed it")
        return result

    return {
        "copy inside a registration": copy(0, MIB),
        "copy across two registrations": copy(0, 2 * MIB),
        "copy half registered": copy(MIB, 2 * MIB),
        "register twice": code("cuMemHostRegister_v2", start, MIB, 0),
    }


def _everyday_calls(event: int) -> dict[str, int]:
    out, page = byref(c_uint64()), 2 * MIB
    return {
        "cuMemGetInfo": code("cuMemGetInfo_v2", out, out),
        "cuMemCreate": code("cuMemCreate", out, page, properties(), 0),
        "cuMemAddressReserve": code("cuMemAddressReserve", out, page, 0, 0, 0),
        "cuMemHostAlloc": code("cuMemHostAlloc", out, page, 0),
        "cuEventQuery": code("cuEventQuery", event),
    }


def without_a_context() -> dict[str, int]:
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_everyday_calls, get("cuEventCreate", 0)).result()


def after_a_fork() -> dict[str, int]:
    """A negative answer is the signal that ended the child."""
    event, pinned = get("cuEventCreate", 0), get("cuMemHostAlloc", MIB, 0)

    def in_child(action: Callable[[], int]) -> int:
        child = os.fork()
        if not child:
            os._exit(min(action(), 255))
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    def result_of(name: str) -> int:
        return _everyday_calls(event)[name]

    answers = {
        name: in_child(functools.partial(result_of, name)) for name in _everyday_calls(event)
    }
    data = noise(MIB)
    ctypes.memmove(pinned, data, MIB)
    status = answers["read pinned memory"] = in_child(lambda: ctypes.string_at(pinned, MIB) != data)
    require(status <= 0, "a child read other data from pinned memory")
    return answers


PROBES: list[Callable[[], object]] = [odd_mappings, odd_pins, without_a_context, after_a_fork]
