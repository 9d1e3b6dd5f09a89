"""`pageweave.stats`, which works without PyTorch too."""

from typing import Any

from .. import _adapter
from . import as_labelled


def stats() -> dict[str, Any]:
    """Where the memory is, and counters for each GPU, the host and offload.

    docs/memory.md explains the account, and docs/interfaces.md lists the counters.
    """
    if _adapter.installed:
        from . import census

        census.take()
    return as_labelled()
