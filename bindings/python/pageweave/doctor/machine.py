"""The driver, the GPUs and pinning, found out by trying."""

import ctypes
import os
import platform
import sys
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

from .. import _library, _setting

_MAJOR, _MINOR, _VIRTUAL_MEMORY = 75, 76, 102
_STUB = 34
# Caps are seen up to 2 GB. Pinning to exhaustion can leave a machine unable to pin at all.
_PIN_STEP, _PIN_STEPS = 64 << 20, 36
_LANE_RATES = {1: 0.25, 2: 0.5, 3: 0.985, 4: 1.969, 5: 3.938, 6: 7.563}

_CUDA: _library.Signatures = {
    "cuInit": (c_int, c_uint),
    "cuDriverGetVersion": (c_int, POINTER(c_int)),
    "cuDeviceGetCount": (c_int, POINTER(c_int)),
    "cuDeviceGet": (c_int, POINTER(c_int), c_int),
    "cuDeviceGetName": (c_int, c_char_p, c_int, c_int),
    "cuDeviceGetPCIBusId": (c_int, c_char_p, c_int, c_int),
    "cuDeviceGetAttribute": (c_int, POINTER(c_int), c_int, c_int),
    "cuDeviceTotalMem_v2": (c_int, POINTER(c_size_t), c_int),
    "cuDevicePrimaryCtxRetain": (c_int, POINTER(c_void_p), c_int),
    "cuCtxSetCurrent": (c_int, c_void_p),
    "cuMemHostAlloc": (c_int, POINTER(c_void_p), c_size_t, c_uint),
    "cuMemFreeHost": (c_int, c_void_p),
}
_NVML: _library.Signatures = {
    "nvmlInit_v2": (c_int,),
    "nvmlSystemGetDriverVersion": (c_int, c_char_p, c_uint),
    "nvmlDeviceGetHandleByPciBusId_v2": (c_int, c_char_p, POINTER(c_void_p)),
    "nvmlDeviceGetMaxPcieLinkGeneration": (c_int, c_void_p, POINTER(c_uint)),
    "nvmlDeviceGetCurrPcieLinkWidth": (c_int, c_void_p, POINTER(c_uint)),
}


def _open_nvml() -> ctypes.CDLL | None:
    try:
        nvml = _library.declare(ctypes.CDLL("libnvidia-ml.so.1"), _NVML)
    except OSError:
        return None
    return None if nvml.nvmlInit_v2() else nvml


def _link(cuda: ctypes.CDLL, nvml: ctypes.CDLL | None, device: c_int) -> dict[str, float] | None:
    """The best generation, because an idle link slows down, and the present width."""
    bus, gpu, generation, width = ctypes.create_string_buffer(32), c_void_p(), c_uint(), c_uint()
    if (
        not nvml
        or cuda.cuDeviceGetPCIBusId(bus, len(bus), device)
        or nvml.nvmlDeviceGetHandleByPciBusId_v2(bus, byref(gpu))
        or nvml.nvmlDeviceGetMaxPcieLinkGeneration(gpu, byref(generation))
        or nvml.nvmlDeviceGetCurrPcieLinkWidth(gpu, byref(width))
    ):
        return None
    rate = round(_LANE_RATES.get(generation.value, 0) * width.value, 1)
    return {"generation": generation.value, "width": width.value, "gigabytes_per_second": rate}


def _virtual_memory(ordinal: int, offered: bool) -> str:
    if not offered:
        return "not offered"
    library, block = _library.library(), c_void_p()
    if library.pageweave_allocate(byref(block), 1, ordinal, None, 0):
        return "untested, since nothing can be allocated"
    library.pageweave_release(block)
    library.pageweave_empty_cache()
    return "works" if _library.counters()["devices"][ordinal]["stitching"] else "cannot stitch"


def _gpu(cuda: ctypes.CDLL, nvml: ctypes.CDLL | None, ordinal: int) -> dict[str, Any]:
    device, name, memory = c_int(), ctypes.create_string_buffer(256), c_size_t()
    cuda.cuDeviceGet(byref(device), ordinal)
    cuda.cuDeviceGetName(name, len(name), device)
    cuda.cuDeviceTotalMem_v2(byref(memory), device)

    def attribute(which: int) -> int:
        value = c_int()
        cuda.cuDeviceGetAttribute(byref(value), which, device)
        return value.value

    return {
        "name": name.value.decode(errors="replace"),
        "capability": [attribute(_MAJOR), attribute(_MINOR)],
        "memory_bytes": memory.value,
        "virtual_memory": _virtual_memory(ordinal, bool(attribute(_VIRTUAL_MEMORY))),
        "link": _link(cuda, nvml, device),
    }


def _pinning(cuda: ctypes.CDLL) -> dict[str, Any] | None:
    context, block = c_void_p(), c_void_p()
    if cuda.cuDevicePrimaryCtxRetain(byref(context), 0) or cuda.cuCtxSetCurrent(context):
        return None
    if _library.library().pageweave_host_allocate(byref(block), 1):
        return None
    _library.library().pageweave_host_release(block)
    _library.empty_host_cache()
    host = _library.counters()["host"]
    blocks: list[int | None] = []
    refused = bool(host["refused_pins"])
    while not refused and len(blocks) < min(_PIN_STEPS, host["pinned_limit"] // _PIN_STEP):
        refused = bool(cuda.cuMemHostAlloc(byref(block), _PIN_STEP, 0))
        blocks += [] if refused else [block.value]
    for each in blocks:
        cuda.cuMemFreeHost(each)
    return {
        "pinned_bytes": len(blocks) * _PIN_STEP,
        "refused": refused,
        "limit_bytes": host["pinned_limit"],
    }


def _gpus() -> dict[str, Any]:
    found: dict[str, Any] = {"cards": [], "pinning": None}
    try:
        cuda = _library.declare(ctypes.CDLL("libcuda.so.1"), _CUDA)
    except OSError:
        return found | {"driver": {"error": "no NVIDIA driver was found"}}
    if result := cuda.cuInit(0):
        why = "is the CUDA Toolkit's stub" if result == _STUB else f"found no GPU (error {result})"
        return found | {"driver": {"error": f"the driver {why}"}}

    nvml = _open_nvml()
    count, cuda_version, text = c_int(), c_int(), ctypes.create_string_buffer(80)
    cuda.cuDeviceGetCount(byref(count))
    cuda.cuDriverGetVersion(byref(cuda_version))
    if nvml:
        nvml.nvmlSystemGetDriverVersion(text, len(text))
    return {
        "driver": {
            "version": text.value.decode() or None,
            "cuda": f"{cuda_version.value // 1000}.{cuda_version.value % 1000 // 10}",
        },
        "cards": [_gpu(cuda, nvml, ordinal) for ordinal in range(count.value)],
        "pinning": _pinning(cuda),
    }


def describe() -> dict[str, Any]:
    setting, setting_error = _setting.current(), None
    try:
        _library.configure(setting)
    except ValueError as error:
        setting_error = str(error).removeprefix("pageweave: ")
        # The rest is still worth knowing, and needs a library with good options.
        os.environ.pop("PAGEWEAVE_CONF", None)
        _library.load(_library.path_in(""))
    return {
        **_gpus(),
        # A container under WSL has the kernel, but not the variables.
        "wsl": "microsoft" in platform.release().lower() or "WSL_DISTRO_NAME" in os.environ,
        "hook_active": "pageweave._hook" in sys.modules,
        "setting": setting,
        "setting_error": setting_error,
    }
