"""Calls that a driver may accept or refuse. Each probe returns result codes by name.

They run on the card and on the simulator, which must refuse whatever the card refuses.
"""

import ctypes
import mmap
import os
import threading
from ctypes import byref, c_uint64

from driver import (
    MIB,
    READ_WRITE,
    call,
    code,
    create,
    get,
    granularity,
    mapped,
    new_stream,
    properties,
    reserve,
)


def odd_mappings():
    page = granularity()
    single, double = create(page), create(2 * page)

    def map_at(address, size, offset, handle):
        return code("cuMemMap", address, size, offset, handle, 0)

    def with_a_hole():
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
        "map a handle twice": map_at(reserve(page), page, 0, single),
        "unmap part of a mapping": code("cuMemUnmap", mapped([double], 2 * page), page),
        "unmap two mappings at once": code("cuMemUnmap", mapped([single] * 2, page), 2 * page),
        "unmap over a hole": code("cuMemUnmap", with_a_hole(), 3 * page),
        "grant part of a mapping": code(
            "cuMemSetAccess", mapped([double], 2 * page), page, READ_WRITE, 1
        ),
        "free a mapped reservation": code("cuMemAddressFree", mapped([single], page), page),
        "release a mapped handle": code("cuMemRelease", single),
    }


def odd_pins():
    memory = mmap.mmap(-1, 4 * MIB, mmap.MAP_PRIVATE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    device, stream = get("cuMemAlloc_v2", 4 * MIB), new_stream()
    call("cuMemHostRegister_v2", start, MIB, 0)
    call("cuMemHostRegister_v2", start + MIB, MIB, 0)

    def copy(offset, size):
        return code("cuMemcpyHtoDAsync_v2", device, start + offset, size, stream)

    answers = {
        "copy inside a registration": copy(0, MIB),
        "copy across two registrations": copy(0, 2 * MIB),
        "copy half registered": copy(MIB, 2 * MIB),
        "register twice": code("cuMemHostRegister_v2", start, MIB, 0),
    }
    call("cuCtxSynchronize")
    return answers


def _everyday_calls(event):
    out, page = byref(c_uint64()), 2 * MIB
    return {
        "cuMemGetInfo": code("cuMemGetInfo_v2", out, out),
        "cuMemCreate": code("cuMemCreate", out, page, properties(), 0),
        "cuMemAddressReserve": code("cuMemAddressReserve", out, page, 0, 0, 0),
        "cuMemHostAlloc": code("cuMemHostAlloc", out, page, 0),
        "cuEventQuery": code("cuEventQuery", event),
    }


def without_a_context():
    answers, event = {}, get("cuEventCreate", 0)
    thread = threading.Thread(target=lambda: answers.update(_everyday_calls(event)))
    thread.start()
    thread.join()
    return answers


def after_a_fork():
    """A negative answer is the signal that ended the child."""
    event, pinned = get("cuEventCreate", 0), get("cuMemHostAlloc", MIB, 0)

    def in_child(action):
        child = os.fork()
        if not child:
            os._exit(min(action(), 255))
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    answers = {
        name: in_child(lambda name=name: _everyday_calls(event)[name])
        for name in _everyday_calls(event)
    }
    answers["read pinned memory"] = in_child(lambda: len(ctypes.string_at(pinned, 8)) - 8)
    return answers


PROBES = [odd_mappings, odd_pins, without_a_context, after_a_fork]
