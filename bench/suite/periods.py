"""Finding the steps of a trace that marks none, from where it repeats itself."""

import itertools
import operator
from array import array
from collections import Counter
from collections.abc import Sequence

from .traces import ALLOCATE, Trace

_LAST_OPERATIONS = 1 << 20
_CANDIDATES = 8


def _lifetimes(trace: Trace, first: int) -> Sequence[int]:
    """0 for an allocation, and for a free the block's age. Sizes are left out, since they change
    with the length of the input."""
    born: dict[int, int] = {}
    ages = array("i")
    for now, (kind, slot, _, _) in enumerate(trace.since(first)):
        if kind == ALLOCATE:
            born[slot] = now
        ages.append(now - born.get(slot, now + 1))
    return ages


def _candidates(ages: Sequence[int]) -> list[int]:
    """Many lifetimes occur once in a step, so the period is a distance that many of them share."""
    last: dict[int, int] = {}
    distances = set()
    for now, age in enumerate(ages):
        if age > 0 and age in last:
            distances.add((age, now - last[age]))
        last[age] = now
    votes = Counter(distance for _, distance in distances)
    return [distance for distance, _ in votes.most_common(_CANDIDATES)]


def _repeating_part(ages: Sequence[int], period: int) -> range:
    longest, start = range(0), 0
    for same, run in itertools.groupby(map(operator.eq, ages, ages[period:])):
        end = start + sum(1 for _ in run)
        if same and end - start >= period:
            longest = max(longest, range(start, end + period), key=len)
        start = end
    # The layers of a forward pass repeat too, but each leaves blocks behind.
    left = 2 * ages[longest.start : longest.start + period].count(0) - period
    return longest if left <= period // 200 else range(0)


def mark_steps(trace: Trace) -> None:
    """Does nothing unless one period, repeated, makes up half of the operations looked at."""
    if trace.steps:
        return
    first = max(0, len(trace) - _LAST_OPERATIONS)
    ages = _lifetimes(trace, first)
    parts = {period: _repeating_part(ages, period) for period in sorted(_candidates(ages))}
    period = max(parts, key=lambda each: len(parts[each]), default=0)
    if not period or 2 * len(parts[period]) < len(ages):
        return
    # A step ends where the least is live.
    start = first + parts[period].start
    one = itertools.islice(trace.since(start), period - 1)
    changes = (size if kind == ALLOCATE else -size for kind, _, size, _ in one)
    levels = list(itertools.accumulate(changes, initial=0))
    trace.mark_steps(
        range(start + levels.index(min(levels)), first + parts[period].stop + 1, period)
    )
