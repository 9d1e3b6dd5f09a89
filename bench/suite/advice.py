"""Whether the out-of-memory error is right: each job runs again with the setting that it names."""

import gc
import itertools
import os
import re
import shlex
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import simgpu

from . import children
from .allocators import OURS

_GIB = 2**30
_VARIABLE = "PYTORCH_CUDA_ALLOC_CONF"
_OUTLOOKS = {"the job, with": "finishes", "the job, provided": "may finish", "No setting": "none"}
# A setting that may finish the job can be followed by another.
_MOST_ROUNDS = 4

# The card and the disk, and the host's RAM in GiB.
MACHINES = {
    "P40 cut to 2 GiB": ("card:p40,memory:2G,disk:0", 64),
    "T4 cut to 4 GiB, pinning capped": ("card:t4,memory:4G,pinned:1G,disk:0", 32),
    "RTX 3060 cut to 3 GiB, little RAM": ("card:3060,memory:3G,disk:0", 6),
    "M40 cut to 6 GiB, no VMM": ("card:m40,memory:6G,vmm:off,disk:0", 32),
    "RTX 3060 cut to 3 GiB, little RAM, a disk": ("card:3060,memory:3G,disk:200G", 6),
}
OPTIONS = (
    "",
    "offload:checkpoints",
    "offload:auto",
    "offload:all,host_limit:1G",
    "device_limit:1G,overflow:512M",
)


class Case(NamedTuple):
    job: str
    machine: str
    options: str


def cases() -> Iterator[Case]:
    from workloads.shortages import JOBS

    return itertools.starmap(Case, itertools.product(JOBS, MACHINES, OPTIONS))


def _attempt(job: str, card: str, setting: str) -> dict[str, Any]:
    import torch

    import pageweave
    from simgpu.small_values import SmallValues
    from workloads.shortages import JOBS

    simgpu.configure(f"{card},schedule:eager")
    os.environ[_VARIABLE] = setting
    gc.freeze()
    try:
        with SmallValues():
            JOBS[job]()
    except torch.cuda.OutOfMemoryError as error:
        return {"error": str(error)}
    host = pageweave.stats()["host"]
    return {"host_bytes": host["peak_live_bytes"]}


def _most_generous(base: str, ram: int) -> Iterator[str]:
    """All the RAM and the disk that a job can have, with and without lean and overflow."""
    base += f',disk:"{tempfile.gettempdir()}"'
    for lean, overflow in (("on", "auto"), ("off", "auto"), ("on", "0")):
        yield f"{base},offload:all,lean:{lean},overflow:{overflow},host_limit:{ram * 800}M"


def follow(case: Case) -> dict[str, Any]:
    """Needs a process that has not started the driver."""
    card, ram = MACHINES[case.machine]
    first = setting = f"{OURS},ram:{ram}G,{case.options}"
    outlooks, errors = [], []
    while "error" in (found := children.forked(_attempt, case.job, card, setting)):
        errors.append(error := found["error"])
        outlooks += [outlook for words, outlook in _OUTLOOKS.items() if words in error]
        advised = re.search(rf"^  {_VARIABLE}=(.*)", error, re.MULTILINE)
        if not advised or len(errors) == _MOST_ROUNDS:
            break
        [setting] = shlex.split(advised[1])
    finished = "error" not in found and found["host_bytes"] <= ram * _GIB
    if outlooks[-1:] == ["none"]:
        tries = (
            children.forked(_attempt, case.job, card, each) for each in _most_generous(first, ram)
        )
        is_true = "finishes" not in outlooks and all("error" in each for each in tries)
    else:
        is_true = finished and "finishes" not in outlooks[:-1]
    return {
        "outlooks": outlooks,
        "finished": finished,
        "is_true": is_true,
        "setting": setting,
        "errors": errors,
    }


def in_child(chosen: list[list[str]]) -> list[dict[str, Any]]:
    import torch._dynamo  # noqa: F401

    import workloads.shortages  # noqa: F401

    return [Case(*each)._asdict() | follow(Case(*each)) for each in chosen]


def measure(chosen: list[Case]) -> Any:
    return children.run(__name__, [chosen], "", "")
