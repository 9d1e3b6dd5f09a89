"""Exits with 0 if this machine has an NVIDIA GPU."""

import ctypes
import sys
from ctypes import POINTER, c_char_p, c_int, c_uint

# Each returns a CUresult.
_PARAMETERS: dict[str, list[type]] = {
    "cuInit": [c_uint],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetName": [c_char_p, c_int, c_int],
}


def gpu_name() -> str | None:
    """The first one's."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    for symbol, parameters in _PARAMETERS.items():
        function = getattr(driver, symbol)
        function.restype, function.argtypes = c_int, parameters
    device, name = c_int(), ctypes.create_string_buffer(256)
    if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0):
        return None
    driver.cuDeviceGetName(name, len(name), device)
    return name.value.decode(errors="replace")


if __name__ == "__main__":
    sys.exit(not gpu_name())
