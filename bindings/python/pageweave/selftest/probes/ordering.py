"""Events, by which the host and other streams wait for a stream's work."""

from ..problems import DriverError, require
from . import driver
from .driver import MIB, call, code, get, new_stream, write

# The seconds that a slow kernel takes.
SPIN = 0.2
_FILLED, _MARK = MIB // 32, 0x5A


def _late_fill() -> tuple[int, int]:
    """A block that a stream fills only after a slow kernel, and an event recorded after that."""
    block, stream, event = get("cuMemAlloc_v2", _FILLED), new_stream(), get("cuEventCreate", 2)
    write(block, bytes(_FILLED))
    driver.spin(stream, SPIN)
    call("cuMemsetD8Async", block, _MARK, _FILLED, stream)
    call("cuEventRecord", event, stream)
    return block, event


def _is_filled_for(stream: int, block: int) -> bool:
    seen = bytearray(_FILLED)
    call("cuMemcpyAsync", driver.address_of(seen), block, _FILLED, stream)
    call("cuStreamSynchronize", stream)
    return seen.count(_MARK) == _FILLED


def events() -> None:
    """pageweave reuses and unmaps memory as soon as an event says that its work has finished."""
    reader, (block, event) = new_stream(), _late_fill()
    while (result := code("cuEventQuery", event)) == driver.NOT_READY:
        pass
    if result:
        raise DriverError("cuEventQuery", result)
    require(_is_filled_for(reader, block), "an event passed before its work had finished")


def stream_waits() -> None:
    """These waits alone order offload's copies, and a block's reuse on another stream."""
    reader, (block, event) = new_stream(), _late_fill()
    call("cuStreamWaitEvent", reader, event, 0)
    require(_is_filled_for(reader, block), "a stream did not wait for an event")
