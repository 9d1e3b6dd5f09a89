"""Exits with 0 if this machine has an NVIDIA GPU."""

import ctypes
import sys


def has_gpu() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return (
        not driver.cuInit(0)
        and not driver.cuDeviceGetCount(ctypes.byref(count))
        and count.value > 0
    )


if __name__ == "__main__":
    sys.exit(not has_gpu())
