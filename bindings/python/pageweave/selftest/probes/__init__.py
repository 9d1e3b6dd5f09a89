"""Questions for the CUDA driver, asked through ctypes. Each needs a process of its own.

`pageweave selftest` asks those of `essentials`, which are built from the others, and of
`host_pages`. `make test-gpu` also asks all of `contract`, `measurements` and `host_memory`.
"""

from typing import Any

from ..problems import NOT_SUPPORTED, DriverError, RefusedError, cause_of
from . import contract, driver, essentials, host_memory, host_pages, measurements

PROBES = {
    probe.__name__: probe
    for module in (essentials, host_pages, contract, measurements, host_memory)
    for probe in module.PROBES
}


def run(name: str, **arguments: Any) -> Any:
    """Returns the probe's answer, or {"refused": why} if the driver cleanly refuses a feature."""
    driver.start()
    try:
        answer = PROBES[name](**arguments)
    except (DriverError, RefusedError) as error:
        if isinstance(error, DriverError) and error.result != NOT_SUPPORTED:
            raise
        answer = {"refused": cause_of(error)}
    # A fault lasts, so this tells it from a clean refusal among the codes that were recorded.
    driver.call("cuCtxSynchronize")
    return answer
