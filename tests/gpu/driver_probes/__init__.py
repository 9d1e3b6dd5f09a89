"""The probes that `pageweave selftest` leaves out, since they fill the GPU or only serve to correct
the simulator. They are built from the self-test's own, and run as those do."""

from ctypes import c_int, c_size_t, c_uint, c_void_p

from pageweave.selftest.probes import driver

from . import contract, host_memory, measurements

driver.PARAMETERS |= {
    "cuMemAddressFree": [c_void_p, c_size_t],
    "cuMemFreeHost": [c_void_p],
    "cuMemHostRegister_v2": [c_void_p, c_size_t, c_uint],
    "cuPointerGetAttribute": [c_void_p, c_int, c_void_p],
}
PROBES = {
    probe.__name__: probe for probe in contract.PROBES + measurements.PROBES + host_memory.PROBES
}


def full_name(name: str) -> str:
    """As `probes.run` takes it."""
    return f"{PROBES[name].__module__}:{name}"
