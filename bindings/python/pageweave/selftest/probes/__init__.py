"""Questions for the CUDA driver, asked through ctypes. Each needs a process of its own.

A probe tries one feature that pageweave depends on. It takes a few hundred MiB of the GPU at most,
so other processes can go on using it.
"""

import pkgutil
from typing import Any

from ..problems import NOT_SUPPORTED, DriverError, RefusedError, cause_of
from . import driver


def run(name: str, **arguments: Any) -> Any:
    """Returns the answer of the probe "module:function", or {"refused": why} if the driver cleanly
    refuses a feature."""
    driver.start()
    try:
        answer = pkgutil.resolve_name(name)(**arguments)
    except (DriverError, RefusedError) as error:
        if isinstance(error, DriverError) and error.result != NOT_SUPPORTED:
            raise
        answer = {"refused": cause_of(error)}
    # A fault lasts, so this tells it from a clean refusal among the codes that were recorded.
    driver.call("cuCtxSynchronize")
    return answer
