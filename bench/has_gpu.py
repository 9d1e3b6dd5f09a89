"""Exits with 0 if this machine has an NVIDIA GPU."""

import ctypes
import sys


def gpu_name() -> str | None:
    """The first one's."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0):
        return None
    driver.cuDeviceGetName(name, len(name), device)
    return name.value.decode(errors="replace")


if __name__ == "__main__":
    sys.exit(not gpu_name())
