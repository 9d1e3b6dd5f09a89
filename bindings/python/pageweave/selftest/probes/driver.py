"""The CUDA driver through ctypes, as far as the probes need it."""

import ctypes
import functools
import mmap
import os
import struct
import time
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from ..problems import DriverError

MIB = 2**20
DEVICE, HOST_NUMA = 1, 3
NOT_READY = 600
CAPABILITY_MAJOR, CAPABILITY_MINOR, HAS_VIRTUAL_MEMORY = 75, 76, 102
THREADS = 256

# What `seconds` reads. On the simulator the self-test puts the cost model's clock here.
clock: Callable[[], float] = time.perf_counter
_kept: list[mmap.mmap] = []

# Each returns a CUresult. A CUdeviceptr is a c_void_p here, since it may also be a host address.
PARAMETERS: dict[str, list[type]] = {
    "cuCtxSetCurrent": [c_void_p],
    "cuCtxSynchronize": [],
    "cuDeviceGetAttribute": [c_void_p, c_int, c_int],
    "cuDeviceGetName": [c_char_p, c_int, c_int],
    "cuDevicePrimaryCtxRetain": [c_void_p, c_int],
    "cuDeviceTotalMem_v2": [c_void_p, c_int],
    "cuDriverGetVersion": [c_void_p],
    "cuEventCreate": [c_void_p, c_uint],
    "cuEventQuery": [c_void_p],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuInit": [c_uint],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p],
    "cuLaunchKernelEx": [c_void_p, c_void_p, c_void_p, c_void_p],
    "cuMemAddressReserve": [c_void_p, c_size_t, c_size_t, c_void_p, c_uint64],
    "cuMemAlloc_v2": [c_void_p, c_size_t],
    "cuMemCreate": [c_void_p, c_size_t, c_void_p, c_uint64],
    "cuMemGetAllocationGranularity": [c_void_p, c_void_p, c_int],
    "cuMemGetInfo_v2": [c_void_p, c_void_p],
    "cuMemHostAlloc": [c_void_p, c_size_t, c_uint],
    "cuMemMap": [c_void_p, c_size_t, c_size_t, c_uint64, c_uint64],
    "cuMemRelease": [c_uint64],
    "cuMemSetAccess": [c_void_p, c_size_t, c_void_p, c_size_t],
    "cuMemUnmap": [c_void_p, c_size_t],
    "cuMemcpy": [c_void_p, c_void_p, c_size_t],
    "cuMemcpyAsync": [c_void_p, c_void_p, c_size_t, c_void_p],
    "cuMemcpyDtoDAsync_v2": [c_void_p, c_void_p, c_size_t, c_void_p],
    "cuMemcpyDtoHAsync_v2": [c_void_p, c_void_p, c_size_t, c_void_p],
    "cuMemcpyHtoDAsync_v2": [c_void_p, c_void_p, c_size_t, c_void_p],
    "cuMemsetD8Async": [c_void_p, c_ubyte, c_size_t, c_void_p],
    "cuModuleGetFunction": [c_void_p, c_void_p, c_char_p],
    "cuModuleLoadData": [c_void_p, c_void_p],
    "cuStreamBeginCapture_v2": [c_void_p, c_int],
    "cuStreamCreate": [c_void_p, c_uint],
    "cuStreamEndCapture": [c_void_p, c_void_p],
    "cuStreamSynchronize": [c_void_p],
    "cuStreamWaitEvent": [c_void_p, c_void_p, c_uint],
    "cuThreadExchangeStreamCaptureMode": [c_void_p],
}


@functools.cache
def function(name: str) -> Any:
    """Looked up at its first call, since an older driver lacks some."""
    found = getattr(ctypes.CDLL("libcuda.so.1"), name)
    found.restype, found.argtypes = c_int, PARAMETERS[name]
    return found


def code(name: str, *arguments: object) -> int:
    return int(function(name)(*arguments))


def call(name: str, *arguments: object) -> None:
    result = code(name, *arguments)
    if result:
        raise DriverError(name, result)


def get(name: str, *arguments: object) -> int:
    """Calls a function whose first parameter is its result."""
    result = c_uint64()
    call(name, byref(result), *arguments)
    return result.value


def start() -> int:
    call("cuInit", 0)
    context = get("cuDevicePrimaryCtxRetain", 0)
    call("cuCtxSetCurrent", context)
    return context


def gpu_name() -> str:
    name = ctypes.create_string_buffer(256)
    call("cuDeviceGetName", name, len(name), 0)
    return name.value.decode(errors="replace")


def attribute(number: int) -> int | str:
    value = c_int()
    result = code("cuDeviceGetAttribute", byref(value), number, 0)
    return f"error {result}" if result else value.value


def free_memory() -> int:
    return get("cuMemGetInfo_v2", byref(c_uint64()))


def identity() -> dict[str, Any]:
    version = get("cuDriverGetVersion")
    return {
        "name": gpu_name(),
        "capability": [
            get("cuDeviceGetAttribute", number, 0)
            for number in (CAPABILITY_MAJOR, CAPABILITY_MINOR)
        ],
        "driver_cuda": f"{version // 1000}.{version % 1000 // 10}",
        "memory_bytes": get("cuDeviceTotalMem_v2", 0),
        "free_bytes": free_memory(),
    }


def seconds(action: Callable[..., object], *arguments: object) -> float:
    began = clock()
    action(*arguments)
    return clock() - began


def properties(location: int = DEVICE, number: int = 0) -> bytes:
    return struct.pack("iiii16x", 1, 0, location, number)


def granularity(location: int = DEVICE) -> int:
    return get("cuMemGetAllocationGranularity", properties(location), 0)


def reserve(size: int) -> int:
    return get("cuMemAddressReserve", size, 0, 0, 0)


def create(size: int, location: int = DEVICE) -> int:
    return get("cuMemCreate", size, properties(location), 0)


READ_WRITE = struct.pack("iii", DEVICE, 0, 3)


def grant(address: int, size: int) -> None:
    call("cuMemSetAccess", address, size, READ_WRITE, 1)


def mapped(handles: Sequence[int], size: int) -> int:
    """The handles, each of that size, side by side at a new address."""
    address = reserve(len(handles) * size)
    for index, handle in enumerate(handles):
        call("cuMemMap", address + index * size, size, 0, handle, 0)
    grant(address, len(handles) * size)
    return address


def address_of(buffer: bytearray | mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def pageable_memory(size: int) -> int:
    """The address of whole pages of ordinary memory, which stay until the process ends."""
    _kept.append(mmap.mmap(-1, size, mmap.MAP_PRIVATE))
    return address_of(_kept[-1])


def new_stream() -> int:
    return get("cuStreamCreate", 1)


def noise(size: int) -> bytes:
    """New bytes each time. Their period is a prime, so that a misplaced page shows."""
    period = 65537
    return (os.urandom(period) * (size // period + 1))[:size]


def write(address: int, data: bytes) -> None:
    call("cuMemcpy", address, data, len(data))
    call("cuCtxSynchronize")


def read(address: int, size: int) -> bytes:
    data = ctypes.create_string_buffer(size)
    call("cuCtxSynchronize")
    call("cuMemcpy", data, address, size)
    return data.raw


def read_word(address: int) -> int:
    return int.from_bytes(read(address, 4), "little")


def kernels_source(overlapping: bool) -> str:
    text = Path(__file__).with_name("kernels.ptx").read_text()
    if overlapping:
        text = text.replace(".version 6.0", ".version 7.8").replace("sm_50", "sm_90")
        text = text.replace("// OVERLAP", "griddepcontrol.launch_dependents; griddepcontrol.wait;")
    return text


@functools.cache
def kernel(name: str, overlapping: bool = False) -> int:
    module = get("cuModuleLoadData", kernels_source(overlapping).encode())
    return get("cuModuleGetFunction", module, name.encode())


def launch(
    name: str, threads: int, stream: int, *arguments: int, overlapping: bool = False
) -> None:
    """An overlapping kernel starts while the one before it still runs, as Hopper allows."""
    values = [c_uint64(each) for each in arguments]
    pointers = (c_uint64 * len(values))(*map(ctypes.addressof, values))
    width = min(threads, THREADS)
    # The grid, the block, the shared memory and the stream.
    placement = (threads // width, 1, 1, width, 1, 1, 0, stream)
    if overlapping:
        overlap = ctypes.create_string_buffer(struct.pack("i4xi60x", 6, 1))
        config = struct.pack("7I4xQQI4x", *placement, ctypes.addressof(overlap), 1)
        call("cuLaunchKernelEx", config, kernel(name, True), pointers, 0)
    else:
        call("cuLaunchKernel", kernel(name), *placement, pointers, 0)


def spin(stream: int, duration: float) -> None:
    launch("spin", 1, stream, int(duration * 1e9))
