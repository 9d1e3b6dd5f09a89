"""Whether kernels can work on the host's memory, and how much slower they then are."""

from collections.abc import Callable
from ctypes import byref, c_int
from types import SimpleNamespace
from typing import Any

from pageweave.selftest.probes.driver import (
    DEVICE,
    HOST_NUMA,
    MIB,
    code,
    create,
    get,
    granularity,
    mapped,
    noise,
    read,
    seconds,
    write,
)
from pageweave.selftest.problems import DriverError, require

HOST = 2
OPERAND = 64 * MIB


def _as_tensor(address: int, size: int) -> Any:
    import torch

    interface = {"shape": (size // 4,), "typestr": "<f4", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


def _slowdowns(address: int, size: int) -> dict[str, float]:
    """Time on this memory over time on the GPU's own, which must give the same results."""
    import torch

    foreign = _as_tensor(address, size).view(-1, 1024)
    values = torch.randint(8, foreign.shape).float()
    own = values.cuda()
    # By a kernel, since a driver may refuse to copy across two kinds of memory.
    torch.mul(own, 1, out=foreign)
    # Two results could be wrong alike, so the host vouches for one.
    require(torch.equal((foreign * 2).cpu(), values * 2), "kernels do not read what they wrote")
    rows = torch.zeros(len(own), dtype=torch.long, device="cuda")
    operators: dict[str, Callable[[Any], Any]] = {
        "elementwise": lambda x: x * 2,
        "cuBLAS": lambda x: x @ own[:1024].T,
        "cuDNN": lambda x: torch.conv2d(x.view(-1, 4, 32, 32), own[0, :36].view(1, 4, 3, 3)),
        "atomics": lambda x: x.index_add_(0, rows, torch.ones_like(x)).clone(),
    }

    def finish(operator: Callable[[Any], Any], operand: Any) -> None:
        operator(operand)
        torch.cuda.synchronize()

    answers = {}
    for name, operator in operators.items():
        same = torch.allclose(operator(foreign).cpu(), operator(own).cpu())
        require(same, f"{name} gives other results than on the GPU's own memory")
        times = [seconds(finish, operator, operand) for operand in (foreign, own)]
        answers[name] = round(times[0] / times[1], 1)
    return answers


def zero_copy() -> dict[str, Any]:
    try:
        pinned = get("cuMemHostAlloc", OPERAND, 3)
    except DriverError as error:
        return {"refused": str(error)}
    return _slowdowns(pinned, OPERAND)


def _copy_across(block: int, size: int) -> int:
    """The result of one copy of the whole block, which is written by halves."""
    data, half, target = noise(size), size // 2, get("cuMemAlloc_v2", size)
    write(block, data[:half])
    write(block + half, data[half:])
    result = code("cuMemcpy", target, block, size)
    require(result or read(target, size) == data, "a copy across both halves changed the data")
    return result


def _memory_type(address: int) -> int | str:
    kind = c_int()
    result = code("cuPointerGetAttribute", byref(kind), 2, address)
    return f"error {result}" if result else kind.value


def host_pages() -> dict[str, Any]:
    """A block whose first half is on the GPU, and its second on the host."""
    answers: dict[str, Any] = {}
    size = OPERAND // 2
    for name, location in (("HOST_NUMA", HOST_NUMA), ("HOST", HOST)):
        try:
            block = mapped([create(size, DEVICE), create(size, location)], size)
        except DriverError as error:
            answers[name] = str(error)
            continue
        answers[name] = {
            "granularity": granularity(location),
            "memory types": [_memory_type(block + at) for at in (0, size)],
            "copy across": _copy_across(block, 2 * size),
            "slowdown": _slowdowns(block, 2 * size),
        }
    return answers


PROBES: list[Callable[[], object]] = [zero_copy, host_pages]
