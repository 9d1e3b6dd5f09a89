"""Choosing the one setting that would finish a job, from what is known when it fails.

A failure shows only the first shortage, so the setting covers later ones too: paging for any
tensor, and overflow for one operator that exceeds the GPU. Neither costs anything until it is
needed. lean changes rounding, so it is added only where those two would not do.
"""

from collections.abc import Callable
from typing import NamedTuple

from .. import _backends
from . import TENSOR_KINDS
from .job import Job
from .shortage import AUTO, Refusal, Shortage

_MIB, _GIB = 2**20, 2**30
# The backward of a softmax, for one, has three tensors of a size.
_TENSORS_OF_AN_OPERATOR = 3


class Advice(NamedTuple):
    setting: str | None  # with the user's other options; None if no setting would finish the job
    is_sure: bool
    adds_lean: bool
    room: int  # on the host, for this process
    cannot_pin: bool  # enough for the request
    may_not_pin: bool  # enough for all of its operator
    state_exceeds_room: bool  # so smaller inputs would not help


class _Demand(NamedTuple):
    """In bytes, on the GPU and the host together."""

    state: int  # weights, gradients and optimizer state, with what is to come
    kept: int  # that, and the KV cache that is sure to come
    certain: int  # that, and the activations, temporaries and request at the failure
    likely: int  # all of them by the end of the step, if its layers are alike
    most: int


def _foresee(facts: Shortage, job: Job) -> _Demand:
    held = {kind: facts.on_gpu[kind] + facts.on_host[kind] for kind in TENSOR_KINDS}
    state = held["weights"] + held["gradients"] + held["optimizer_state"]
    state = max(state - facts.labelled_on_host, 0) + job.state_to_come
    kept = state + max(held["kv_cache"], job.least_cache)
    saved, passing = held["activations"], held["temporaries"] + facts.size
    # The running layer has saved anything from all of its share to none, or if it is the first, a
    # quarter.
    layers = max(job.layers, 1)
    most_of_a_layer = saved // job.layer if job.layer else 4 * saved if job.layers else saved
    likely = kept + passing + saved // (job.layer + 1) * layers
    most = max(kept, state + job.largest_cache) + passing + most_of_a_layer * layers
    return _Demand(state, kept, kept + saved + passing, likely, most)


def _room_on_host(facts: Shortage, job: Job) -> int:
    """An eighth is left to the system. Budgets that the user set are trusted: there may be swap."""
    share = facts.ram // facts.ranks
    usable = min(share, facts.ram - facts.on_host["other_processes"])
    taken = facts.on_host["runtime"] + (0 if job.is_loading else facts.labelled_on_host)
    room = max(usable - taken - share // 8, 0)
    room -= room % (_GIB if room >= 12 * _GIB else 128 * _MIB if room >= _GIB else _MIB)
    budgets = (facts.host_limit_option, facts.overflow_option)
    return int(max(room, sum(each for each in budgets if each != AUTO)))


def _operands_beyond_gpu(facts: Shortage, job: Job, largest: int) -> int:
    """What an operator on tensors of that size takes, or 0 if the GPU can hold it."""
    is_stuck = job.is_paged and not facts.host_was_full and largest >= facts.size
    operands = _TENSORS_OF_AN_OPERATOR * largest
    return operands if is_stuck or operands > facts.usable else 0


def _driver_refused(facts: Shortage) -> bool:
    refusals = (Refusal.PIN_REFUSED, Refusal.UNSUPPORTED)
    return facts.overflow in refusals or facts.host_pages == Refusal.PIN_REFUSED


def _budgets(facts: Shortage, job: Job, room: int, operands: int) -> dict[str, str]:
    changes = {}
    if facts.overflow_option != AUTO and not _driver_refused(facts):
        changes["overflow"] = "auto"
    # What is available changes a little from run to run. A limit of 0 would turn offload off.
    if room and (room > facts.host_limit * 9 // 8 or facts.host_limit > room * 9 // 8):
        changes["host_limit"] = f"{room // _MIB}M" if room % _GIB else f"{room // _GIB}G"
    needs_pinning = operands or not job.can_page
    if needs_pinning and not _driver_refused(facts) and facts.pinned_limit_option < room:
        changes["pinned_limit"] = "auto"
    return changes


def choose(facts: Shortage, job: Job, can_pin: Callable[[int], bool]) -> Advice:
    """`can_pin` asks the driver, and is called only where one operator may exceed the GPU."""
    demand, room = _foresee(facts, job), _room_on_host(facts, job)
    state_exceeds_room = demand.state > facts.usable + room
    lean = bool(_operands_beyond_gpu(facts, job, job.largest_unlean))
    largest = max(facts.size, facts.largest_block)
    lean_avoids_largest = lean and job.largest_unlean >= largest
    operands = 0 if lean_avoids_largest else _operands_beyond_gpu(facts, job, largest)

    # Overflow is sure to need the request, and may need all the operands.
    may_not_pin = cannot_pin = _driver_refused(facts)
    if operands and not cannot_pin and facts.size <= room and not state_exceeds_room:
        may_not_pin = not can_pin(min(facts.overflowed + operands, room // 2))
        cannot_pin = may_not_pin and not can_pin(facts.overflowed + facts.size)

    budgets = _budgets(facts, job, room, operands)
    room = room if "host_limit" in budgets or not room else facts.host_limit
    pages, has_more_room = job.can_page and not job.is_paged, room > facts.host_limit
    overflows_more = budgets.keys() - {"host_limit"} or (has_more_room and facts.overflow)
    helps = pages or (has_more_room if facts.host_was_full else overflows_more and not cannot_pin)

    # A job is given up only by what is certain, since an earlier pass, or a model's first stage,
    # can mislead the estimates. Nobody can say how much lean would save, so it is a last chance.
    both = facts.usable + room
    fits_nowhere = facts.size > facts.usable * 9 // 8 and (cannot_pin or facts.size > room)
    is_hopeless = fits_nowhere or demand.certain > both or not helps
    is_short_of_pins = bool(operands) and may_not_pin
    if job.can_be_lean and demand.likely - demand.kept > demand.likely // 8:
        lean = lean or is_hopeless or is_short_of_pins or demand.likely > both

    setting = None
    if demand.kept <= both and (lean or not is_hopeless):
        changes = ({"offload": "all"} if pages else {}) | ({"lean": "on"} if lean else {}) | budgets
        entries = (f"{key}:{value}" for key, value in changes.items())
        setting = ",".join([_backends.without(job.setting, changes), *entries])
    need = max(demand.most + operands + facts.overflowed - facts.usable, 0)
    is_foreseen = job.can_page and job.is_foreseeable and facts.usable and not facts.keeps_growing
    is_sure = bool(is_foreseen) and not is_short_of_pins and need * 3 // 2 <= room
    return Advice(setting, is_sure, lean, room, cannot_pin, may_not_pin, state_exceeds_room)
