"""The checks of host pages, and of code that reaches paged tensors by their addresses."""

from ..doctor import traps
from . import settings
from .driver_checks import STAY_ON_GPU
from .machine import JOB_SECONDS, Machine, failure, failure_without_pageweave
from .outcomes import Outcome, Status

# Each is a module of `jobs.addresses`.
KINDS = ("wrong_values", "illegal_accesses", "graphs", "false_shortages", "crashes")
_OPTIONS = f"offload:all,device_limit:{settings.ADDRESS_LIMIT},poison:on"
_COUNTERS = {"bytes_to_host": "moved to the host", "peak_host_page_bytes": "in host pages at once"}
_STAND_IN = "only the addresses of PyTorch's and Triton's kernels were checked"


def host_operators(machine: Machine) -> Outcome:
    reply = machine.ask("jobs.host_operators:compare", "values", JOB_SECONDS)
    if reply.refused:
        return Outcome(Status.NOT_APPLICABLE, reply.problem)
    return failure_without_pageweave(reply, "") if reply.problem else Outcome(Status.PASSED)


def _run(machine: Machine, kinds: list[str], options: list[str]) -> Outcome:
    triton = machine.versions["triton"]
    reply = machine.ask(
        "jobs.addresses:run",
        "addresses",
        JOB_SECONDS,
        settings.with_backend([_OPTIONS, *options]),
        kinds=kinds,
        triton=bool(triton and traps.triton_supports(triton, tuple(machine.gpu["capability"]))),
        host_pages=settings.NO_HOST_PAGES not in options,
    )
    if reply.problem:
        return failure(reply)
    counters = reply.answer["counters"]
    if not any(counters[each] for each in _COUNTERS):
        return Outcome(Status.FAILED, "the cases show nothing, since no tensor left the GPU")
    remarks = [f"{name} cannot be used here" for name in reply.answer["left_out"]]
    remarks += [_STAND_IN] * machine.simulated
    figures = [
        machine.count(name, counters[each] / 2**20, "MiB") for each, name in _COUNTERS.items()
    ]
    if reply.answer["lacked_host_pages"]:
        remarks.insert(0, f"pageweave got too few host pages, so {STAY_ON_GPU}")
        return Outcome(Status.FALLBACK, "; ".join(remarks), figures)
    return Outcome(Status.PASSED, "; ".join(remarks), figures)


def cases_of(kind: str, machine: Machine) -> Outcome:
    return _run(machine, [kind], machine.options)


def without_host_pages(machine: Machine) -> Outcome:
    """All kinds share one process, since starting PyTorch takes longer than they do."""
    return _run(machine, list(KINDS), [*machine.options, settings.NO_HOST_PAGES])
