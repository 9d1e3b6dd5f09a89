"""The checks of the driver: each runs a probe, and says what its answer means for pageweave."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .machine import Machine, failure
from .outcomes import Figure, Outcome, Status
from .settings import NO_VMM

# Takes named values from a probe's answer.
_Reader = Callable[[Any], dict[str, float]]

_PAGEABLE = "pageweave uses pageable memory, which is slower, for what cannot be pinned"
_PLAIN = "pageweave uses plain allocations, so memory can fragment"
_UNSTITCHED = "pageweave runs without stitching, and reserves more memory"
STAY_ON_GPU = "tensors whose addresses have been taken stay on the GPU"
_MAPPING_STEPS = {
    "create": "create",
    "map": "map",
    "grant": "set access to",
    "unmap": "unmap",
    "release": "release",
}


def _rates(answer: dict[str, float]) -> dict[str, float]:
    return {f"copy {direction} memory": rate for direction, rate in answer.items()}


def _mapping_costs(answer: dict[str, list[float]]) -> dict[str, float]:
    return {f"{words} a page of 8 MiB": answer[step][0] for step, words in _MAPPING_STEPS.items()}


def _check(
    machine: Machine,
    probe: str,
    fallback: str = "",
    reader: _Reader | None = None,
    unit: str = "",
    **arguments: Any,
) -> Outcome:
    reply = machine.probe(probe, **arguments)
    # Some containers leave the driver's compiler out. pageweave has no kernels, so it needs none.
    if reply.problem.startswith("cuModuleLoadData gave"):
        return Outcome(Status.NOT_RUN, f"the probe's kernel cannot be loaded: {reply.problem}")
    if reply.problem:
        return failure(reply)
    if refusal := (reply.answer or {}).get("refused"):
        if not fallback:
            return Outcome(Status.FAILED, refusal)
        return Outcome(Status.FALLBACK, f"{refusal}; {fallback}")
    if not reader:
        return Outcome(Status.PASSED)
    figures = [machine.timing(name, value, unit) for name, value in reader(reply.answer).items()]
    if machine.simulated:
        return Outcome(Status.PASSED, figures=figures)
    gpu, modelled = machine.probe_cost_model(probe)
    if modelled is None:
        return Outcome(Status.PASSED, "the cost model could not be run beside it", figures)
    for name, value in reader(modelled).items():
        figures.append(Figure(name, round(value, 2), unit, "cost model", gpu))
    return Outcome(Status.PASSED, figures=figures)


def pinning(machine: Machine) -> Outcome:
    reply = machine.probe("copies:pinning", "calls")
    if reply.problem:
        return failure(reply)
    pinned = reply.answer["pinned_bytes"] >> 20
    if reply.answer["capped"]:
        cap = f"the driver refuses to pin 64 MiB more after {pinned} MiB"
        return Outcome(Status.FALLBACK, f"{cap}; {_PAGEABLE}")
    return Outcome(Status.PASSED, figures=[machine.count("pinned with no refusal", pinned, "MiB")])


def capture(machine: Machine) -> Outcome:
    return _check(machine, "graphs:capture", _PLAIN, with_mapping=NO_VMM not in machine.options)


pageable_copies = partial(_check, probe="copies:pageable_copies", reader=_rates, unit="GB/s")
pinned_copies = partial(pageable_copies, probe="copies:pinned_copies", fallback=_PAGEABLE)
events = partial(_check, probe="ordering:events")
stream_waits = partial(_check, probe="ordering:stream_waits")
mapping = partial(_check, probe="pages:mapping", fallback=_PLAIN, reader=_mapping_costs, unit="us")
aliases = partial(_check, probe="pages:aliases", fallback=_UNSTITCHED)
host_pages = partial(_check, probe="host_pages:host_page_swaps", fallback=STAY_ON_GPU)
