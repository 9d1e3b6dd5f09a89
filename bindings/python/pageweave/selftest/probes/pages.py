"""Mapping the GPU's pages at other addresses, and at two addresses at once."""

import statistics
import struct
from collections.abc import Callable
from typing import Any

from ..problems import RefusedError, require
from . import driver
from .driver import MIB, call, code, create, get, grant, launch, mapped, noise, read, reserve

ROUNDS = 2000


def _require_virtual_memory() -> None:
    if driver.attribute(driver.HAS_VIRTUAL_MEMORY) != 1:
        raise RefusedError("the driver offers no virtual memory management")


def release_while_mapped() -> int:
    """Imported pages are held by their mappings alone."""
    page = driver.granularity()
    handle, data = create(page), noise(page)
    address = mapped([handle], page)
    driver.write(address, data)
    result = code("cuMemRelease", handle)
    require(not result, f"releasing a mapped handle gave {result}")
    require(read(address, page) == data, "a mapping lost its data with its handle")
    return result


def costs_of_handles(size: int, count: int) -> dict[str, list[float]]:
    """Microseconds for each handle, as median and worst."""
    base, handles = reserve(count * size), list[int]()
    places = range(base, base + count * size, size)
    times = {
        "create": [driver.seconds(lambda: handles.append(create(size))) for _ in places],
        "map": [
            driver.seconds(call, "cuMemMap", at, size, 0, handle, 0)
            for at, handle in zip(places, handles, strict=True)
        ],
        "grant": [driver.seconds(grant, at, size) for at in places],
        "unmap": [driver.seconds(call, "cuMemUnmap", at, size) for at in places],
        "release": [driver.seconds(call, "cuMemRelease", handle) for handle in handles],
    }
    return {
        name: [round(1e6 * statistics.median(each), 1), round(1e6 * max(each), 1)]
        for name, each in times.items()
    }


def mapping() -> dict[str, list[float]]:
    """Pages must keep their data when they move to other addresses. Returns what that costs."""
    _require_virtual_memory()
    page = driver.granularity()
    handles, data = [create(page), create(page)], noise(2 * page)
    first = mapped(handles, page)
    driver.write(first, data)
    require(read(first, 2 * page) == data, "a block of two pages lost its data")
    for offset in (0, page):
        call("cuMemUnmap", first + offset, page)
    swapped = read(mapped(handles[::-1], page), 2 * page)
    require(swapped == data[page:] + data[:page], "pages lost their data when they were remapped")
    release_while_mapped()
    return costs_of_handles(8 * MIB, 16)


def map_twice() -> int:
    page = driver.granularity()
    handle, second, data = create(page), reserve(page), noise(page)
    first = mapped([handle], page)
    result = code("cuMemMap", second, page, 0, handle, 0)
    if not result:
        grant(second, page)
        driver.write(second, data)
        require(read(first, page) == data, "a write to one address was not seen at the other")
    return result


def alias_coherence() -> dict[str, Any]:
    """Words that one kernel wrote through one address and the next missed through another."""
    page, stream = driver.granularity(), driver.new_stream()
    handle, count = create(page), get("cuMemAlloc_v2", 4)
    aliases, spare = [mapped([handle], page) for _ in range(2)], get("cuMemAlloc_v2", page)

    answers = {}

    def check(
        name: str,
        threads: int,
        between: Callable[[int], None] = lambda step: None,
        overlapping: bool = False,
    ) -> None:
        call("cuMemsetD8Async", aliases[0], 0, page, stream)
        call("cuMemsetD8Async", count, 0, 4, stream)
        for step in range(ROUNDS):
            launch(
                "advance", threads, stream, aliases[step % 2], step, count, overlapping=overlapping
            )
            between(step)
        seen = [read(alias, 4 * threads) for alias in aliases]
        require(any(map(any, seen)), "the kernels did not run")
        missed = driver.read_word(count)
        require(not missed, f"stitching is unsafe on this GPU: {name!r} missed {missed} words")
        last = struct.pack("I", ROUNDS) * threads
        require(seen == [last, last], f"stitching is unsafe on this GPU: {name!r} left wrong words")
        answers[name] = missed

    def copy_out_and_in(step: int) -> None:
        call("cuMemcpyAsync", spare, aliases[1 - step % 2], page, stream)
        call("cuMemcpyAsync", aliases[step % 2], spare, page, stream)

    def unmap_a_third(step: int) -> None:
        if step % 100 == 0:
            driver.spin(stream, 0.005)
            call("cuMemUnmap", mapped([handle], page), page)

    check("small kernels", 256)
    check("large kernels", page // 4)
    check("with copies", page // 4, copy_out_and_in)
    check("while another alias is unmapped", page // 4, unmap_a_third)
    if int(driver.attribute(driver.CAPABILITY_MAJOR)) >= 9:
        check("overlapped launches", 4096, overlapping=True)
    return answers


def aliases() -> None:
    _require_virtual_memory()
    if result := map_twice():
        raise RefusedError(f"the driver does not map a page twice: cuMemMap gave {result}")
    alias_coherence()
