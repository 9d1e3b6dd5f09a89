"""Host pages behind a GPU address, with which a tensor leaves the GPU and keeps its address."""

import ctypes
import struct

from ..problems import DriverError, RefusedError, cause_of, require
from . import copies, driver, words
from .driver import DEVICE, HOST_NUMA, call, create, mapped, noise, read, write

_READ_ONLY = struct.pack("iii", DEVICE, 0, 1)
_HOST_NUMA_ID = 134


def _create_on_host(size: int) -> int:
    """The pages are on the GPU's own NUMA node, if the driver names one."""
    node = driver.attribute(_HOST_NUMA_ID)
    place = driver.properties(HOST_NUMA, max(node, 0) if isinstance(node, int) else 0)
    return driver.get("cuMemCreate", size, place, 0)


def page_size() -> int:
    """Raises RefusedError unless a host page can be mapped. A driver's attributes do not tell."""
    try:
        page = max(driver.granularity(), driver.granularity(HOST_NUMA))
        mapped([_create_on_host(page)], page)
    except DriverError as error:
        raise RefusedError(f"the driver maps no host pages: {cause_of(error)}") from error
    return page


def block_of(handles: list[tuple[int, int]]) -> int:
    """Handles, each with its size, side by side at a new address."""
    total = sum(size for _, size in handles)
    start = address = driver.reserve(total)
    for handle, size in handles:
        call("cuMemMap", address, size, 0, handle, 0)
        driver.grant(address, size)
        address += size
    return start


def blocks(page: int) -> dict[str, int]:
    """Two blocks of four pages. The mixed one has a GPU page at each end."""
    middle = (_create_on_host(2 * page), 2 * page)
    return {
        "host pages": block_of([(_create_on_host(4 * page), 4 * page)]),
        "mixed pages": block_of([(create(page), page), middle, (create(page), page)]),
    }


def _check_copies(kind: str, block: int, size: int) -> None:
    stream, on_gpu = driver.new_stream(), driver.get("cuMemAlloc_v2", size)
    for host in (driver.pageable_memory(size), *copies.pin_up_to(size, size)):
        data = noise(size)
        ctypes.memmove(host, data, size)
        call("cuMemcpyHtoDAsync_v2", block, host, size, stream)
        call("cuMemcpyDtoDAsync_v2", on_gpu, block, size, stream)
        call("cuStreamSynchronize", stream)
        require(read(on_gpu, size) == data, f"a copy to {kind} or on to the GPU changed the data")
        write(on_gpu, data := noise(size))
        call("cuMemcpyDtoDAsync_v2", block, on_gpu, size, stream)
        call("cuMemcpyDtoHAsync_v2", host, block, size, stream)
        call("cuStreamSynchronize", stream)
        require(ctypes.string_at(host, size) == data, f"a copy from {kind} changed the data")


def _check_kernels(kind: str, block: int, size: int) -> None:
    write(block, words.filled(size, 0))
    for value in range(3):
        words.advance(block, size, value)
    words.require_no_mismatch(f"a kernel read wrong words from {kind}")
    require(read(block, size) == words.filled(size, 3), f"a kernel's write to {kind} was lost")


def _swap(address: int, size: int, old: int, new: int) -> None:
    """Replaces the pages behind an address, by the same calls as pageweave."""
    call("cuCtxSynchronize")
    call("cuMemSetAccess", address, size, _READ_ONLY, 1)
    elsewhere, stream = mapped([new], size), driver.new_stream()
    call("cuMemcpyDtoDAsync_v2", elsewhere, address, size, stream)
    call("cuStreamSynchronize", stream)
    for each in (elsewhere, address):
        call("cuMemUnmap", each, size)
    call("cuMemMap", address, size, 0, new, 0)
    driver.grant(address, size)
    call("cuMemRelease", old)


def _check_swaps(page: int) -> None:
    """The middle of a block goes to the host and back, twice, with a kernel after each swap."""
    size, middle = 4 * page, create(2 * page)
    block = block_of([(create(page), page), (middle, 2 * page), (create(page), page)])
    for value, make in enumerate((_create_on_host, create) * 2):
        if value < 2:
            write(block, data := noise(size))
        else:
            write(block, words.filled(size, value))
            words.advance(block, size, value)
            data = words.filled(size, value + 1)
        _swap(block + page, 2 * page, middle, middle := make(2 * page))
        require(read(block, size) == data, "a block lost its data when its pages were swapped")
        if value >= 2:
            words.advance(block, size, value + 1)
            words.require_no_mismatch("a kernel read wrong words after pages were swapped")


def host_page_swaps() -> None:
    page = page_size()
    for kind, block in blocks(page).items():
        _check_copies(kind, block, 4 * page)
        _check_kernels(kind, block, 4 * page)
    _check_swaps(page)
