"""The table of checks, in the order in which they run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from . import address_checks as addresses
from . import driver_checks as driver
from . import job_checks as jobs
from . import setup_checks as setup
from .machine import Machine
from .outcomes import Outcome
from .settings import NO_HOST_PAGES, NO_OFFLOAD, NO_OVERFLOW, NO_PINNING, NO_STITCHING, NO_VMM


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[Machine], Outcome]
    # The checks that must hold first. They run even if only this one is chosen.
    needs: tuple[str, ...] = ("gpu",)
    # The options under which pageweave does not use what is checked. The first of them is the
    # workaround for a failure, unless a milder one is found.
    avoided_by: tuple[str, ...] = ()
    # Milder options. After a failure the check runs again under each, until it passes.
    worth_trying: tuple[str, ...] = ()
    # What to say about a failure that no option works round.
    advice: str = ""
    # Whether such a failure leaves no point in running the later checks.
    vital: bool = False


_BROKEN_DRIVER = "PyTorch itself depends on this, so try another driver or GPU."
_ANY_JOB = ("gpu", "torch", "adapter")
_COMPARED = (*_ANY_JOB, "reference")
_MILDER = (NO_STITCHING, NO_PINNING, NO_VMM)
_WITHOUT_HOST_PAGES = (NO_HOST_PAGES, NO_VMM, NO_PINNING)


def _offload(name: str, job: jobs.Job) -> Check:
    return Check(name, partial(jobs.compare, job), _COMPARED, (NO_OFFLOAD,), _MILDER)


def _compiled(name: str, job: jobs.Job) -> Check:
    return Check(name, partial(jobs.compare_compiled, job), _ANY_JOB, (NO_OFFLOAD,), _MILDER)


def _addresses(kind: str) -> Check:
    run = partial(addresses.cases_of, kind)
    return Check(kind, run, _ANY_JOB, (NO_OFFLOAD,), (NO_HOST_PAGES, *_MILDER))


CHECKS = (
    Check("gpu", setup.gpu, needs=()),
    Check("torch", setup.pytorch, needs=()),
    Check("pageable_copies", driver.pageable_copies, advice=_BROKEN_DRIVER, vital=True),
    Check("pinning", driver.pinning, avoided_by=(NO_PINNING,)),
    Check("pinned_copies", driver.pinned_copies, avoided_by=(NO_PINNING,)),
    Check("events", driver.events, advice=_BROKEN_DRIVER, vital=True),
    Check("stream_waits", driver.stream_waits, advice=_BROKEN_DRIVER, vital=True),
    Check("mapping", driver.mapping, avoided_by=(NO_VMM,)),
    Check("aliases", driver.aliases, avoided_by=(NO_STITCHING, NO_VMM)),
    Check("host_pages", driver.host_pages, avoided_by=_WITHOUT_HOST_PAGES),
    Check("host_operators", addresses.host_operators, ("gpu", "torch"), _WITHOUT_HOST_PAGES),
    Check(
        "capture",
        driver.capture,
        advice="Do not use CUDA graphs together with pageweave on this driver.",
    ),
    Check("adapter", setup.adapter, ("gpu", "torch")),
    Check("reference", jobs.reference, ("gpu", "torch")),
    Check(
        "allocator",
        partial(jobs.compare, jobs.ALLOCATOR),
        _COMPARED,
        worth_trying=_MILDER,
        advice="Keep to PyTorch's own allocator on this machine.",
        vital=True,
    ),
    _offload("checkpoints", jobs.CHECKPOINTS),
    _offload("activations", jobs.ACTIVATIONS),
    _offload("auto", jobs.AUTO),
    _offload("all", jobs.ALL),
    _offload("pinning_capped", jobs.PINNING_CAPPED),
    Check(
        "overflow",
        partial(jobs.compare, jobs.OVERFLOW),
        _COMPARED,
        (NO_OVERFLOW, NO_PINNING),
        (NO_STITCHING, NO_VMM),
    ),
    _compiled("triton", jobs.TRITON),
    _compiled("compile", jobs.COMPILED),
    *map(_addresses, addresses.KINDS),
    Check("no_host_pages", addresses.without_host_pages, _ANY_JOB, (NO_OFFLOAD,), _MILDER),
    Check("step_times", jobs.step_times, _ANY_JOB, worth_trying=_MILDER),
)
NAMES = [check.name for check in CHECKS]


def chosen(names: list[str]) -> list[Check]:
    needed = {need for check in CHECKS if check.name in names for need in check.needs}
    return [check for check in CHECKS if check.name in {*names, *needed, "gpu"}]
