"""What only a card can tell: costs, waits, coherence and limits. Each probe returns its figures.

A failed assertion is something that pageweave depends on.
"""

import ctypes
import mmap
import os
import statistics
import threading
import time
from ctypes import byref, c_uint64
from types import SimpleNamespace

import driver
from driver import (
    DEVICE,
    GIB,
    HOST,
    HOST_NUMA,
    MIB,
    DriverError,
    attribute,
    call,
    code,
    create,
    free_memory,
    get,
    grant,
    granularity,
    launch,
    mapped,
    new_stream,
    read_word,
    reserve,
    seconds,
    spin,
)

SPIN = 0.2


def card():
    name = ctypes.create_string_buffer(256)
    call("cuDeviceGetName", name, len(name), 0)
    size, address = 2**47, c_uint64()
    while size and code("cuMemAddressReserve", byref(address), size, 0, 0, 0):
        size //= 2
    return {
        "name": name.value.decode(),
        "driver": get("cuDriverGetVersion"),
        "context MiB": (get("cuDeviceTotalMem_v2", 0) - free_memory()) // MIB,
        "granularity": granularity(),
        "largest reservation GiB": size // GIB,
        "attributes": {number: attribute(number) for number in (91, 102, 103, 110, 115, 141, 145)},
    }


def _memory_calls():
    """Each can be made once, in any order."""
    page = granularity()
    spare, empty, handle = create(page), reserve(page), create(page)
    fresh, old = reserve(page), mapped([create(page)], page)
    call("cuMemMap", fresh, page, 0, create(page), 0)
    pinned, event, out = get("cuMemHostAlloc", page, 0), get("cuEventCreate", 0), byref(c_uint64())
    return {
        "cuMemAddressReserve": (out, page, 0, 0, 0),
        "cuMemCreate": (out, page, driver.properties(), 0),
        "cuMemMap": (empty, page, 0, handle, 0),
        "cuMemSetAccess": (fresh, page, driver.READ_WRITE, 1),
        "cuMemUnmap": (old, page),
        "cuMemRelease": (spare,),
        "cuMemGetInfo_v2": (out, out),
        "cuMemHostAlloc": (out, page, 0),
        "cuMemFreeHost": (pinned,),
        "cuEventQuery": (event,),
    }


def waits_behind_a_kernel():
    """Milliseconds, with a kernel of 200 running: the call, the kernel, another thread's launch."""
    context, stream, other = driver.start(), new_stream(), new_stream()
    spin(stream, 0)
    answers = {}
    for name, arguments in _memory_calls().items():
        launches = []

        def launch_meanwhile(launches=launches):
            call("cuCtxSetCurrent", context)
            time.sleep(SPIN / 10)
            launches.append(seconds(spin, other, 0))

        call("cuCtxSynchronize")
        thread, began = threading.Thread(target=launch_meanwhile), time.perf_counter()
        spin(stream, SPIN)
        thread.start()
        took = seconds(call, name, *arguments)
        call("cuStreamSynchronize", stream)
        total = time.perf_counter() - began
        thread.join()
        answers[name] = [round(1e3 * each, 2) for each in (took, total, launches[0])]
    return answers


def mapping_costs():
    """Microseconds for each handle, as median and worst, or as one batch over their number."""
    answers = {}
    for size, count in ((2 * MIB, 256), (8 * MIB, 128), (32 * MIB, 32), (256 * MIB, 8)):
        base, handles = reserve(count * size), []
        places = range(base, base + count * size, size)

        def map_all(places=places, handles=handles, size=size):
            return [
                seconds(call, "cuMemMap", at, size, 0, handle, 0)
                for at, handle in zip(places, handles, strict=True)
            ]

        times = {"create": [seconds(lambda: handles.append(create(size))) for _ in places]}  # noqa: B023
        times["map"] = map_all()
        times["grant"] = [seconds(grant, at, size) for at in places]
        times["unmap"] = [seconds(call, "cuMemUnmap", at, size) for at in places]
        map_all()
        times["grant, batched"] = [seconds(grant, base, count * size) / count]
        times["unmap, batched"] = [seconds(call, "cuMemUnmap", base, count * size) / count]
        times["release"] = [seconds(call, "cuMemRelease", handle) for handle in handles]
        answers[f"{size // MIB} MiB"] = {
            name: [round(1e6 * statistics.median(each), 1), round(1e6 * max(each), 1)]
            for name, each in times.items()
        }
    return answers


def many_mappings():
    """Up to twice what pageweave ever keeps."""
    page, made, before = granularity(), 0, free_memory()
    handles, deadline = [create(page) for _ in range(100)], time.monotonic() + 15
    stopped = "enough"
    try:
        while made < 56000 and time.monotonic() < deadline:
            mapped(handles, page)
            made += len(handles)
    except DriverError as error:
        stopped = str(error)
    return {
        "mappings": made,
        "stopped by": stopped,
        "page tables KiB": (before - free_memory() - 100 * page) // 1024,
    }


def alias_coherence():
    """Words that one kernel wrote through one address and the next missed through another."""
    page, stream, rounds = granularity(), new_stream(), 2000
    handle, count = create(page), get("cuMemAlloc_v2", 4)
    aliases, spare = [mapped([handle], page) for _ in range(2)], get("cuMemAlloc_v2", page)

    def mismatches(threads, between=lambda step: None, overlapping=False):
        call("cuMemsetD8Async", aliases[0], 0, page, stream)
        call("cuMemsetD8Async", count, 0, 4, stream)
        for step in range(rounds):
            launch(
                "advance", threads, stream, aliases[step % 2], step, count, overlapping=overlapping
            )
            between(step)
        assert read_word(aliases[0]) == rounds, "the kernels did not run"
        return read_word(count)

    def copy_out_and_in(step):
        call("cuMemcpyAsync", spare, aliases[1 - step % 2], page, stream)
        call("cuMemcpyAsync", aliases[step % 2], spare, page, stream)

    def unmap_a_third(step):
        if step % 100 == 0:
            spin(stream, 0.005)
            call("cuMemUnmap", mapped([handle], page), page)

    answers = {
        "small kernels": mismatches(256),
        "large kernels": mismatches(page // 4),
        "with copies": mismatches(page // 4, copy_out_and_in),
        "while another alias is unmapped": mismatches(page // 4, unmap_a_third),
    }
    if attribute(75) >= 9:
        answers["overlapped launches"] = mismatches(4096, overlapping=True)
    assert not any(answers.values()), f"stitching is unsafe on this card: {answers}"
    return answers


def _as_tensor(address, size):
    import torch

    interface = {"shape": (size // 4,), "typestr": "<f4", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


def _slowdowns(address, size):
    """Time on this memory over time on the card's own, for operators that give equal results."""
    import torch

    foreign = _as_tensor(address, size).view(-1, 1024)
    own = torch.randint(8, foreign.shape, device="cuda").float()
    foreign.copy_(own)
    rows = torch.zeros(len(own), dtype=torch.long, device="cuda")
    operators = {
        "elementwise": lambda x: x * 2,
        "cuBLAS": lambda x: x @ own[:1024].T,
        "cuDNN": lambda x: torch.conv2d(x.view(-1, 4, 32, 32), own[0, :36].view(1, 4, 3, 3)),
        "atomics": lambda x: x.index_add_(0, rows, torch.ones_like(x)).clone(),
    }
    answers = {}
    for name, operator in operators.items():
        same = torch.allclose(operator(foreign), operator(own))
        times = [
            seconds(lambda x=x, operator=operator: (operator(x), torch.cuda.synchronize()))
            for x in (foreign, own)
        ]
        answers[name] = round(times[0] / times[1], 1) if same else "differs"
    return answers


def zero_copy():
    return _slowdowns(get("cuMemHostAlloc", 64 * MIB, 3), 64 * MIB)


def host_pages():
    """A block whose first half is on the card, and its second on the host."""
    answers, size = {}, 32 * MIB
    for name, location in (("HOST_NUMA", HOST_NUMA), ("HOST", HOST)):
        try:
            block = mapped([create(size, DEVICE), create(size, location)], size)
        except DriverError as error:
            answers[name] = str(error)
            continue
        answers[name] = {
            "granularity": granularity(location),
            "memory types": [get("cuPointerGetAttribute", 2, block + at) for at in (0, size)],
            "copy across": code("cuMemcpy", get("cuMemAlloc_v2", 2 * size), block, 2 * size),
            "slowdown": _slowdowns(block, 2 * size),
        }
    return answers


def calls_during_capture():
    """Each call's result, and that of ending the capture."""
    answers = {}
    for mode, mode_name in enumerate(("global", "thread-local", "relaxed")):
        for name, arguments in _memory_calls().items():
            stream = new_stream()
            call("cuStreamBeginCapture_v2", stream, mode)
            results = [
                code(name, *arguments),
                code("cuStreamEndCapture", stream, byref(c_uint64())),
            ]
            answers.setdefault(mode_name, {})[name] = results
    return answers


def pinning_and_copies():
    """Rates in GB/s. Pinning stops at 4 GiB, or a quarter of the RAM."""
    size, stream = 256 * MIB, new_stream()
    device, memory = get("cuMemAlloc_v2", size), mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    pageable = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    ctypes.memset(pageable, 1, size)
    bound = min(4 * GIB, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4)
    pinned, pins, began = c_uint64(), 0, time.perf_counter()
    while pins * size < bound and not code("cuMemHostAlloc", byref(pinned), size, 0):
        pins += 1
    answers = {
        "pinned MiB": pins * size // MIB,
        "pinning": pins * size / 1e9 / (time.perf_counter() - began),
    }

    def rate(to, source):
        def copy():
            call("cuMemcpyAsync", to, source, size, stream)
            call("cuStreamSynchronize", stream)

        return size / 1e9 / min(seconds(copy) for _ in range(3))

    answers.update({"to pageable": rate(pageable, device), "from pageable": rate(device, pageable)})
    if pins:
        answers.update(
            {"to pinned": rate(pinned.value, device), "from pinned": rate(device, pinned.value)}
        )
        answers["memcpy"] = size / 1e9 / seconds(ctypes.memmove, pageable, pinned.value, size)
    return {name: round(figure, 1) for name, figure in answers.items()}


def a_full_card():
    before, held, failure = free_memory(), [], None
    for size in (256 * MIB, granularity()):
        try:
            while True:
                handle = create(size)
                held.append((handle, mapped([handle], size), size))
        except DriverError as error:
            failure = str(error)
    left, taken = free_memory(), sum(size for _, _, size in held)
    handle, address, size = held[0]
    call("cuMemUnmap", address, size)
    call("cuMemRelease", handle)
    return {
        "first to fail": failure,
        "left free MiB": left / MIB,
        "overhead MiB": (before - left - taken) / MIB,
        "create after a release": code(
            "cuMemCreate", byref(c_uint64()), size, driver.properties(), 0
        ),
    }


PROBES = [
    card,
    waits_behind_a_kernel,
    mapping_costs,
    many_mappings,
    alias_coherence,
    zero_copy,
    host_pages,
    calls_during_capture,
    pinning_and_copies,
    a_full_card,
]
