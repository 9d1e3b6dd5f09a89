"""One allocator on one trace: memory held, the smallest GPU, driver calls and host time."""

import ctypes
import dataclasses
import itertools
import pickle
import tempfile
import time
from concurrent.futures.process import BrokenProcessPool
from ctypes import c_double, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import simgpu

from . import allocators, children
from .allocators import Allocator
from .traces import Trace

MIB, GIB = 2**20, 2**30
SAMPLES = 400
_FEWEST_RUNS, _MOST_RUNS, _TIMING_SECONDS = 2, 10, 8


class _Plan(ctypes.Structure):
    _fields_ = (
        ("operations", c_void_p),
        ("count", c_size_t),
        ("slots", c_size_t),
        ("set_up", c_size_t),
        ("allocate", c_void_p),
        ("release", c_void_p),
        ("stream_for", c_void_p),
    )


_allocator: Allocator
_plan: _Plan
_resizable: bool  # otherwise a smaller card is made by filling the rest


def _start(capacity: int, roomy: int) -> ctypes.CDLL:
    replayer = allocators.replayer()
    if _resizable:
        simgpu.configure(f"memory:{capacity or roomy}")
    if not replayer.replay_start(0 if _resizable else capacity):
        raise children.ChildError("the driver could not be started")
    if _allocator.source == "torch":
        import torch

        torch.cuda.init()
    return replayer


def _memory(capacity: int, roomy: int, steps: int) -> tuple[list[int], list[int]] | None:
    count = min(SAMPLES, _plan.count)
    samples, counts = (c_int64 * (2 * count))(), (c_int64 * (3 * (steps + 1)))()
    done = _start(capacity, roomy).replay_memory(ctypes.byref(_plan), samples, count, counts)
    return (list(samples), list(counts)) if done else None


def _time(threads: int, roomy: int) -> dict[str, float] | None:
    found = (c_double * 3)()
    done = _start(0, roomy * threads).replay_time(ctypes.byref(_plan), threads, found)
    return dict(zip(("pair", "median", "p99"), found, strict=True)) if done else None


def _best_time(threads: int, roomy: int) -> dict[str, float] | None:
    """A shared machine can run at half speed for seconds on end, so the runs are spread out."""
    runs: list[dict[str, float]] = []
    deadline = time.monotonic() + _TIMING_SECONDS
    while len(runs) < _FEWEST_RUNS or (len(runs) < _MOST_RUNS and time.monotonic() < deadline):
        if not (found := children.forked(_time, threads, roomy)):
            return None
        runs.append(found)
    return min(runs, key=lambda each: each["pair"])


def _differences(totals: list[int]) -> list[int]:
    return [after - before for before, after in itertools.pairwise(totals)]


def _per_step(totals: list[int]) -> float | None:
    """The mean over the second half of the steps."""
    late = _differences(totals)[len(totals) // 2 - 1 :]
    return sum(late) / len(late) if len(totals) > 1 and simgpu.is_active() else None


def _smallest_card(trace: Trace, held: int, roomy: int) -> int:
    """To 2 MiB, or to a part in 4,000 if that is more."""
    unit = 2 * MIB

    def completes(units: int) -> bool:
        try:
            return children.forked(_memory, units * unit, roomy, trace.steps) is not None
        except BrokenProcessPool:
            return False

    # Most allocators need little more than the live bytes, so the search widens from there.
    failing, reach = (trace.peak_live - 1) // unit, max(1, trace.peak_live // unit // 200)
    while failing + reach < 2 * held // unit + 64 and not completes(failing + reach):
        failing, reach = failing + reach, 3 * reach
    return unit * children.least_passing(
        completes, failing, failing + reach, max(1, failing // 4000)
    )


def _measure(trace: Trace, threads: int, timed: bool) -> dict[str, Any]:
    roomy = max(24 * GIB, 16 * trace.peak_live)
    found = children.forked(_memory, 0, roomy, trace.steps)
    if found is None:
        return {"error": "it ran out of memory"}
    samples, counts = found
    held = max(samples[1::2])
    if held < trace.peak_live:
        return {"error": "it took less device memory than is live, so it does not allocate there"}
    calls, handles, nanoseconds = (counts[first:-3:3] for first in range(3))
    per_step = _per_step(nanoseconds)
    result = {
        "peak_held": held,
        "live_samples": samples[::2],
        "held_samples": samples[1::2],
        "smallest_card": _smallest_card(trace, held, roomy),
        "driver_calls_per_step": _per_step(calls),
        "handles_per_step": _per_step(handles),
        "driver_ms_per_step": per_step and per_step / 1e6,
        "handles_by_step": _differences([0, *handles]) if simgpu.is_active() else None,
        "driver_ms": counts[-1] / 1e6 if simgpu.is_active() else None,
    }
    if timed:
        result["host_ns"] = _best_time(1, roomy)
        result["host_ns_threaded"] = _best_time(threads, roomy)
    return result


def _prepare(allocator: Allocator, trace: Trace, resizable: bool, set_up: int = 0) -> None:
    global _allocator, _plan, _resizable
    _allocator, _resizable = allocator, resizable
    functions = [ctypes.cast(each, c_void_p) for each in allocators.functions(allocator)]
    _plan = _Plan(
        trace.operations.buffer_info()[0], len(trace), trace.peak_blocks, set_up, *functions
    )


def time_pair(allocator: Allocator, trace: Trace, set_up: int) -> float | None:
    """For a child on the simulator: nanoseconds, after the set-up, on a GPU that is just enough."""
    _prepare(allocator, trace, True, set_up)
    found = children.forked(_time, 1, trace.peak_live)
    return float(found["pair"]) if found else None


def in_child(
    allocator: dict[str, Any], path: str, threads: int, timed: bool, resizable: bool
) -> dict[str, Any]:
    with Path(path).open("rb") as file:
        trace = pickle.load(file)
    _prepare(Allocator(**allocator), trace, resizable)
    try:
        return _measure(trace, threads, timed)
    except BrokenProcessPool:
        return {"error": "it crashed"}


def measure(allocator: Allocator, trace: Trace, card: str | None, threads: int, timed: bool) -> Any:
    more = allocators.jemalloc_variables() if allocator.source == "jemalloc" else {}
    with tempfile.NamedTemporaryFile() as file:
        pickle.dump(trace, file)
        file.flush()
        arguments = [dataclasses.asdict(allocator), file.name, threads, timed, bool(card)]
        settings = card and f"card:{card},context:0,addresses:32T,schedule:eager"
        return children.run(__name__, arguments, allocator.conf, settings, **more)
