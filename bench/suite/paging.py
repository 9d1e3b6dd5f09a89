"""Traffic and time of jobs that are too large for the GPU: under offload:all, and with a peer."""

import contextlib
import dataclasses
import itertools
import statistics
import time
from typing import Any

import simgpu

from . import children
from .allocators import OURS

GIB = 2**30
_FSDP, _DEVICE_MAP = "FSDP2's CPUOffloadPolicy", "accelerate's device_map"
# The title and the peer.
JOBS = {
    "lora": ("Qwen2.5-14B, LoRA", _FSDP),
    "full": ("Llama 3.2 3B, fp32 AdamW", _FSDP),
    "decode": ("Llama 3.1 8B, decoding", _DEVICE_MAP),
    "cache": ("Llama 3.1 8B, 640 sequences with a KV cache of 10 GiB", _DEVICE_MAP),
}
WAYS = ("large enough", "offload:all", "peer")
# The first two steps are for learning the period. The last is recorded only to foresee the others.
_LEARNING, _STEPS = 2, 7


def traffic() -> tuple[int, int] | None:
    """In and out. On a real GPU only pageweave counts it."""
    if simgpu.is_active():
        return simgpu.counter("bytes_to_device"), simgpu.counter("bytes_to_host")
    import torch

    import pageweave

    if torch.cuda.get_allocator_backend() != "pageweave":
        return None
    counted = pageweave.stats()["offload"]
    return counted["bytes_to_device"], counted["bytes_to_host"]


def clock() -> float:
    import torch

    from simgpu import costs

    if simgpu.is_active():
        return costs.seconds()
    torch.cuda.synchronize()
    return time.perf_counter()


def in_child(
    name: str, way: str, gpu: int, layers: int | None = None, saves: bool = False
) -> dict[str, Any]:
    import torch

    from simgpu.costs import Costs
    from simgpu.hollow import HollowHost
    from simgpu.small_values import SmallValues
    from workloads import too_large

    from . import belady

    job, simulated = too_large.JOBS[name], simgpu.is_active()
    job = dataclasses.replace(job, saves_after=_LEARNING if saves else None)
    recorder = belady.Recorder() if way == "offload:all" and simulated else None
    marks: list[Any] = []
    if not simulated and way != "large enough":
        torch.cuda.set_per_process_memory_fraction(min(1, gpu / torch.cuda.mem_get_info()[1]))
    with contextlib.ExitStack() as modes:
        if simulated and way == "peer":
            modes.enter_context(HollowHost())
        model = too_large.build(job, way == "peer", layers)
        for mode in [SmallValues(), Costs(), recorder] if simulated else []:
            modes.enter_context(mode or contextlib.nullcontext())
        results = too_large.run(
            model,
            job,
            _STEPS,
            lambda: marks.append((clock(), traffic(), recorder and len(recorder.accesses))),
        )
    steady = list(itertools.pairwise(marks[_LEARNING - 1 : -1]))
    found = {
        "gpu": gpu,
        "peak_allocated": torch.cuda.max_memory_allocated(),
        "step_seconds": statistics.mean(end[0] - start[0] for start, end in steady),
        "results": None if simulated else results,
    }
    for index, key in enumerate(("bytes_in", "bytes_out")):
        found[key] = marks[0][1] and statistics.mean(b[1][index] - a[1][index] for a, b in steady)
    if recorder:
        fetched = belady.least_fetched(recorder.accesses, gpu)
        found["least_in"] = statistics.mean(sum(fetched[a[2] : b[2]]) for a, b in steady)
    return found


def measure(name: str, way: str, card: str | None, saves: bool = False) -> Any:
    gpu = (12 if name == "decode" else 24) * GIB
    conf = f"{OURS},{way}" if way == "offload:all" else "expandable_segments:True"
    if card and way == "offload:all":
        # Simulated host memory is sparse, so this needs no RAM.
        conf += ",host_limit:128G,pinned_limit:128G"
    memory = 80 * GIB if way == "large enough" else gpu
    settings = card and f"card:{card},memory:{memory},schedule:clock"
    return children.run(__name__, [name, way, gpu, None, saves], conf, settings)
