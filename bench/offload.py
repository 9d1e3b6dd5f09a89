"""The fine-tune's step time and memory with each way of offloading, on the simulated GPU.

Times are the cost model's, and memory is the simulator's count.
"""

import argparse
import json
import os
import subprocess
import sys
from typing import Any

import simgpu

MIB = 2**20
OURS = "backend:pageweave"
CHECKPOINTS = f"{OURS},offload:checkpoints"

# How the workload checkpoints, the allocator's setting, and the cap on pinning.
WAYS = {
    "no offload": ("reentrant", OURS, ""),
    "pageweave, all pinned": ("reentrant", CHECKPOINTS, ""),
    "pageweave, 64 MiB pinned": ("reentrant", CHECKPOINTS, "pinned:64M"),
    "pageweave, nothing pinned": ("reentrant", CHECKPOINTS, "pinned:0"),
    "blocking copies, all pinned": ("host", OURS, ""),
    "blocking copies, pageable": ("blocking", OURS, "pinned:64M"),
}
UNSLOTH_WAYS = {
    "Unsloth's own": ("unsloth", f"{OURS},offload:off", ""),
    "Unsloth on pageweave, 64 MiB pinned": ("unsloth", OURS, "pinned:64M"),
}


def measure_here(arguments: list[str]) -> dict[str, float]:
    import pageweave
    from simgpu import costs
    from workloads import finetune

    options = finetune.parse(arguments)
    steps = finetune.train(finetune.build(options), options)
    with costs.Costs():
        ends = [costs.seconds() for _ in steps]
    stats = pageweave.stats()
    return {
        "seconds": ends[-1] - ends[-2],
        "device": simgpu.counter("held_peak"),
        "allocated": stats["devices"][0]["peak_allocated_bytes"],
        "pinned": simgpu.counter("pinned_peak"),
        "pageable": stats["host"]["peak_pageable_bytes"],
        "ring": stats["offload"]["ring_bytes"],
    }


def measure(way: tuple[str, str, str], card: str, tokens: int) -> Any:
    """The last of three steps of one length."""
    checkpointing, conf, cap = way
    variables = simgpu.environment(
        f"card:{card},data:sparse,schedule:clock,{cap}",
        dict(os.environ, PYTORCH_CUDA_ALLOC_CONF=conf),
    )
    command = [sys.executable, __file__, "--here", f"--checkpointing={checkpointing}", "--steps=3"]
    command += ["--tokens", str(tokens), str(tokens)]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--card", default="m40", choices=["m40", "p40", "t4", "h100"])
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--unsloth", action="store_true", help="add Unsloth, which is installed")
    options = parser.parse_args()

    print("| Way | Step, s | Ratio | Peak allocated, MiB | Pinned, MiB | Pageable, MiB |")
    print("|---|---|---|---|---|---|")
    plain = None
    for name, way in (WAYS | UNSLOTH_WAYS if options.unsloth else WAYS).items():
        found = measure(way, options.card, options.tokens)
        plain = plain or found["seconds"]
        sizes = [f"{found[key] / MIB:,.0f}" for key in ("allocated", "pinned", "pageable")]
        cells = [name, f"{found['seconds']:.3f}", f"{found['seconds'] / plain:.4f}", *sizes]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--here"]:
        print(json.dumps(measure_here(sys.argv[2:])))
    else:
        main()
