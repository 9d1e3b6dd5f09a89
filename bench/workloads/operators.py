"""Microseconds of host time for an operator: in a job that fits, and among tensors that do not.

Run it with and without offload:all. The second part needs a `device_limit` of half their size.
"""

import argparse
import timeit
from collections.abc import Callable

import torch


def _microseconds(action: Callable[[], object], number: int) -> float:
    return min(timeit.repeat(action, number=number, repeat=9)) / number * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, help="cycle through so many, of 512 KiB each")
    count = parser.parse_args().tensors
    if count:
        tensors = [torch.empty(1 << 17, device="cuda") for _ in range(count)]
        cycle = _microseconds(lambda: [each.add_(each) for each in tensors], 1)
        print(f"add_ among {count}: {cycle / count:.1f}")
        return
    small, large = torch.empty(16, device="cuda"), torch.empty(256, 256, device="cuda")
    actions: dict[str, Callable[[], object]] = {
        "add, small": lambda: small + small,
        "add_": lambda: large.add_(large),
        "add": lambda: large + large,
        "view": lambda: large.view(-1),
        "linear": lambda: torch.nn.functional.linear(large, large),
    }
    for name, action in actions.items():
        print(f"{name}: {_microseconds(action, 20000):.2f}")


if __name__ == "__main__":
    main()
