"""Reads tensors that exceed the GPU, while another process takes most of the machine's free RAM.

Run it under offload:all and a device_limit of 1G, on a machine that does nothing else. It checks
the tensors' values, so the simulator needs --numerics.
"""

import subprocess
import sys
import time

import torch

import pageweave

MIB = 2**20
_TAKE = "import sys; held = b'x' * int(sys.argv[1]); print(flush=True); sys.stdin.read()"


def available() -> int:
    return int(pageweave.stats()["account"]["host"]["free"])


def report(when: str) -> None:
    store = pageweave.stats()["offload"]
    taken = (store["pinned_bytes"] + store["pageable_bytes"]) // MIB
    print(f"{when}: {taken} MiB in RAM, {available() // MIB} MiB available")


def main() -> None:
    weights = [torch.full([4 * MIB], float(index), device="cuda") for index in range(80)]

    def step() -> None:
        for index, each in enumerate(weights):
            if each.max().item() != index:
                sys.exit(f"tensor {index} has changed")

    step()
    report("after the first step")
    command = [sys.executable, "-c", _TAKE, str(available() * 19 // 20)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout
        other.stdout.readline()
        time.sleep(1)
        report("once the other process has its memory")
        for _ in range(3):
            step()
        report("three steps later")


if __name__ == "__main__":
    main()
