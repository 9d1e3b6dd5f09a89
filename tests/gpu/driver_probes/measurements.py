"""What only a GPU can tell: costs, waits, coherence and limits. Each probe returns its figures.

No figure is a failure. What a probe requires is right data, or something that pageweave depends on.
"""

import ctypes
import os
import threading
import time
from collections.abc import Callable
from ctypes import byref, c_uint64
from typing import Any

from pageweave.selftest.probes import driver, graphs, pages
from pageweave.selftest.probes.copies import copy_rates, pin_up_to
from pageweave.selftest.probes.driver import (
    MIB,
    attribute,
    call,
    code,
    create,
    free_memory,
    get,
    grant,
    granularity,
    mapped,
    new_stream,
    pageable_memory,
    reserve,
    seconds,
    spin,
)
from pageweave.selftest.probes.graphs import GLOBAL, RELAXED, THREAD_LOCAL, results_in_capture
from pageweave.selftest.probes.ordering import SPIN
from pageweave.selftest.problems import NOT_SUPPORTED, OUT_OF_MEMORY, DriverError, require

GIB = 2**30
TRANSFER = 256 * MIB
# The mode of the capture, and that of the thread. pageweave relaxes its thread.
CAPTURES = {
    "global": (GLOBAL, GLOBAL),
    "thread-local": (THREAD_LOCAL, GLOBAL),
    "relaxed": (RELAXED, GLOBAL),
    "global, in a relaxed thread": (GLOBAL, RELAXED),
}


def description() -> dict[str, Any]:
    size, address = 2**47, c_uint64()
    while size and code("cuMemAddressReserve", byref(address), size, 0, 0, 0):
        size //= 2
    return {
        "name": driver.gpu_name(),
        "driver": get("cuDriverGetVersion"),
        "context MiB": (get("cuDeviceTotalMem_v2", 0) - free_memory()) // MIB,
        "granularity": granularity(),
        "largest reservation GiB": size // GIB,
        "attributes": {number: attribute(number) for number in (91, 102, 103, 110, 115, 141, 145)},
    }


def memory_calls() -> dict[str, tuple[object, ...]]:
    """Those of the self-test, and those that pin."""
    page = granularity()
    return graphs.memory_calls() | {
        "cuMemHostAlloc": (byref(c_uint64()), page, 0),
        "cuMemFreeHost": (get("cuMemHostAlloc", page, 0),),
    }


def waits_behind_a_kernel() -> dict[str, Any]:
    """Milliseconds, with a kernel of 200 running: the call, the kernel, another thread's launch."""
    context, stream, other = driver.start(), new_stream(), new_stream()
    spin(stream, 0)
    answers = {}
    for name, arguments in memory_calls().items():
        launches: list[float] = []

        def launch_meanwhile(launches: list[float] = launches) -> None:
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


def costs_of_batches(size: int, count: int) -> dict[str, list[float]]:
    """Microseconds for each handle when one call covers them all, as both median and worst.

    pageweave unmaps one page at a time, so the self-test does not ask this of a driver.
    """
    base, handles = reserve(count * size), [create(size) for _ in range(count)]
    for index, handle in enumerate(handles):
        call("cuMemMap", base + index * size, size, 0, handle, 0)
    times = {
        "grant, batched": seconds(grant, base, count * size),
        "unmap, batched": seconds(call, "cuMemUnmap", base, count * size),
    }
    for handle in handles:
        call("cuMemRelease", handle)
    return {name: [round(1e6 * each / count, 1)] * 2 for name, each in times.items()}


def mapping_costs() -> dict[str, Any]:
    return {
        f"{size // MIB} MiB": pages.costs_of_handles(size, count) | costs_of_batches(size, count)
        for size, count in ((2 * MIB, 256), (8 * MIB, 128), (32 * MIB, 32), (256 * MIB, 8))
    }


def many_mappings() -> dict[str, Any]:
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


def calls_during_capture() -> dict[str, Any]:
    return {name: results_in_capture(memory_calls(), *modes) for name, modes in CAPTURES.items()}


def quarter_of_the_ram() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4


def pinning_and_copies() -> dict[str, float]:
    """Rates in GB/s."""
    size, pageable, began = TRANSFER, pageable_memory(TRANSFER), time.perf_counter()
    pins = pin_up_to(min(4 * GIB, quarter_of_the_ram()), size)
    answers = {
        "pinned MiB": len(pins) * size // MIB,
        "pinning": len(pins) * size / 1e9 / (time.perf_counter() - began),
    }
    answers |= copy_rates("pageable", pageable, size)
    if pins:
        answers |= copy_rates("pinned", pins[-1], size)
        answers["memcpy"] = size / 1e9 / seconds(ctypes.memmove, pageable, pins[-1], size)
    return {name: round(figure, 1) for name, figure in answers.items()}


def a_full_gpu() -> dict[str, Any]:
    """pageweave makes room when told that memory is out, and then asks again."""
    before, held, failure = free_memory(), [], None
    for size in (256 * MIB, granularity()):
        try:
            while True:
                handle = create(size)
                held.append((handle, mapped([handle], size), size))
        except DriverError as error:
            failure = str(error)
            if error.result == NOT_SUPPORTED and not held:
                raise
            require(error.result == OUT_OF_MEMORY, f"on a full GPU, {failure}")
    left, taken = free_memory(), sum(size for _, _, size in held)
    handle, address, size = held[0]
    call("cuMemUnmap", address, size)
    call("cuMemRelease", handle)
    again = code("cuMemCreate", byref(c_uint64()), size, driver.properties(), 0)
    require(not again, f"memory that was released cannot be had again: cuMemCreate gave {again}")
    return {
        "first to fail": failure,
        "left free MiB": left / MIB,
        "overhead MiB": (before - left - taken) / MIB,
        "create after a release": again,
    }


PROBES: list[Callable[[], object]] = [
    description,
    waits_behind_a_kernel,
    mapping_costs,
    many_mappings,
    pages.alias_coherence,
    calls_during_capture,
    pinning_and_copies,
    a_full_gpu,
]
