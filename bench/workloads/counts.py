"""The host's time for one layer or one pinned tensor, among a thousand and among ten thousand."""

import time
from collections.abc import Callable

import torch

COUNTS, RUNS = (1000, 10000), 5


def frozen_layers(count: int) -> float:
    """Each layer saves a weight that can never leave, and a result that can."""
    weights = [torch.ones(2**14, device="cuda") for _ in range(count)]
    first = torch.ones(2**14, device="cuda", requires_grad=True)
    began, hidden = time.process_time(), first
    for weight in weights:
        hidden = (hidden * weight).exp()
    hidden.sum().backward()
    return time.process_time() - began


def crowded_frozen_layers(count: int) -> float:
    """The same, with room for only half of the results."""
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(1.5 * count * 2**16 / total)
    try:
        return frozen_layers(count)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def pinned_tensors(count: int) -> float:
    """Each needs memory that is not yet pinned."""
    import pageweave

    pageweave.empty_host_cache()
    began = time.process_time()
    kept = [torch.empty(150_000, dtype=torch.uint8, pin_memory=True) for _ in range(count)]
    seconds = time.process_time() - began
    del kept
    return seconds


def main() -> None:
    jobs: list[Callable[[int], float]] = [frozen_layers, crowded_frozen_layers, pinned_tensors]
    for job in jobs:
        few, many = (min(job(count) for _ in range(RUNS)) / count * 1e6 for count in COUNTS)
        print(f"{job.__name__}: {few:.1f} and {many:.1f} us each, a ratio of {many / few:.2f}")


if __name__ == "__main__":
    main()
