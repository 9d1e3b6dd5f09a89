"""The fine-tune with each way of keeping its layer inputs on the host: memory and step time."""

import contextlib
import time
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import simgpu

from . import allocators, children
from .allocators import OURS

_CHECKPOINTS = f"{OURS},offload:checkpoints"
_EXACT_PINS = "pinned_max_round_threshold_mb:1"
_LAYERS, _BYTES_PER_TOKEN = 28, 4 * 3072 * 2


@dataclass(frozen=True)
class Way:
    name: str
    checkpointing: str
    conf: str = ""
    needs: tuple[str, tuple[int, ...]] = ("torch", ())


WAYS = [
    Way("no offload, PyTorch", "reentrant"),
    Way("no offload, pageweave", "reentrant", OURS),
    Way("offload:checkpoints", "reentrant", _CHECKPOINTS),
    Way("offload:checkpoints, 64 MiB pinned", "reentrant", f"{_CHECKPOINTS},pinned_limit:64M"),
    Way("offload:checkpoints, nothing pinned", "reentrant", f"{_CHECKPOINTS},pinned_limit:0"),
    Way("blocking copies, pageable", "blocking"),
    Way("in-stream copies, PyTorch's pool", "host"),
    Way("in-stream copies, PyTorch's, unrounded", "host", _EXACT_PINS, ("torch", (2, 13))),
    Way("in-stream copies, pageweave's pool", "host", OURS),
    Way("in-stream copies, jemalloc pool", "host", f"{OURS},host_pool:jemalloc"),
    Way("save_on_cpu", "save_on_cpu"),
    Way("Unsloth's own", "unsloth", needs=("unsloth_zoo", ())),
    Way("Unsloth on pageweave", "unsloth", f"{OURS},pinned_limit:64M", ("unsloth_zoo", ())),
]


def _pinned_peak() -> int | None:
    import torch

    if simgpu.is_active():
        return simgpu.counter("pinned_peak")
    if torch.cuda.get_allocator_backend() == "pageweave":
        import pageweave

        return int(pageweave.stats()["host"]["peak_pinned_bytes"])
    host = torch.cuda.host_memory_stats() if hasattr(torch.cuda, "host_memory_stats") else {}
    return host.get("reserved_bytes.peak", host.get("allocated_bytes.peak"))


def in_child(checkpointing: str, pool: str | None, steps: int) -> dict[str, Any]:
    """Memory is the peak over changing lengths. Time is a warm step of the longest length."""
    import torch

    import pageweave
    from simgpu import costs
    from workloads import finetune

    options = finetune.parse([f"--checkpointing={checkpointing}", f"--steps={steps}"])
    model = finetune.build(options)
    for _ in finetune.train(model, options):
        pass
    options.tokens, options.steps, options.accumulate = (2048, 2048), 3, 100
    clock = costs.seconds if simgpu.is_active() else time.perf_counter
    with costs.Costs() if simgpu.is_active() else contextlib.nullcontext():
        ends = [clock() for _ in finetune.train(model, options)]
    host = pageweave.stats()["host"]
    if pool and host["pool"] != pool:
        raise children.ChildError("it needs jemalloc 5.3")
    return {
        "step_seconds": ends[-1] - ends[-2],
        "peak_allocated": torch.cuda.max_memory_allocated(),
        "peak_pinned": _pinned_peak(),
        "peak_pageable": host["peak_pageable_bytes"] if host["peak_blocks"] else None,
        "live_hidden_states": _LAYERS * 2048 * _BYTES_PER_TOKEN,
    }


def measure(way: Way, card: str | None, steps: int) -> Any:
    package, least = way.needs
    try:
        found = tuple(int(part) for part in metadata.version(package).split(".")[:2])
    except metadata.PackageNotFoundError:
        raise children.ChildError(f"it needs {package}") from None
    if found < least:
        raise children.ChildError("it needs {} {}.{} or newer".format(package, *least))
    pool = "jemalloc" if "jemalloc" in way.conf else None
    more = allocators.jemalloc_variables() if pool else {}
    settings = card and f"card:{card},memory:80G,schedule:clock"
    return children.run(__name__, [way.checkpointing, pool, steps], way.conf, settings, **more)
