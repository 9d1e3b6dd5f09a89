"""Finding the steps of a trace that marks none.

A phrase is a few consecutive operations, with their sizes left out, since those change with the
length of the input. Some phrases, such as the loss's, occur once in each step.
"""

import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator

from .traces import ALLOCATE, Trace

_LAST_OPERATIONS = 1 << 19
_PHRASE = 16
_MOST_STEPS = 1000
# A step with the optimizer's work is longer than one that only accumulates.
_LONGEST_OVER_SHORTEST = 1.5


def _letters(trace: Trace, first: int) -> Iterator[int]:
    """0 for an allocation, and for a free the block's age, if that is short."""
    born: dict[int, int] = {}
    for now, (kind, slot, _, _) in enumerate(trace.since(first)):
        if kind == ALLOCATE:
            born[slot] = now
        yield min(now - born.get(slot, now - _PHRASE), _PHRASE)


def _distances(places: list[int]) -> list[int]:
    return [after - before for before, after in itertools.pairwise(places)]


def _regular_phrases(text: bytes) -> Iterator[list[int]]:
    """The places of each phrase that recurs evenly, through at least half of the text."""
    starts = range(len(text) - _PHRASE + 1)
    counts = Counter(hash(text[start : start + _PHRASE]) for start in starts)
    found = defaultdict(list)
    for start in starts:
        if 2 <= counts[phrase := hash(text[start : start + _PHRASE])] <= _MOST_STEPS:
            found[phrase].append(start)
    for places in found.values():
        shortest, longest = min(_distances(places)), max(_distances(places))
        is_even = shortest > _PHRASE and longest <= _LONGEST_OVER_SHORTEST * shortest
        if is_even and 2 * (places[-1] - places[0] + longest) >= len(text):
            yield places


def _once_a_step(text: bytes) -> list[int]:
    """Layers recur more often than steps. Chance makes a phrase or two recur, and a step many."""
    by_count = defaultdict(list)
    for places in _regular_phrases(text):
        by_count[len(places)].append(places)
    for fewest in sorted(by_count):
        # A step's phrases can be missing from some steps, such as the first or one that is cut off.
        groups = [group for count, group in by_count.items() if fewest <= count < 2 * fewest]
        if sum(map(len, groups)) >= _PHRASE:
            group = max(groups, key=len)
            return group[len(group) // 2]
    return []


def _are_layers(trace: Trace, text: bytes, first: int, places: list[int]) -> bool:
    """Those of one pass either change the number of live blocks, or lead up to a larger block."""
    start, end = places[-2:]
    if abs(2 * text.count(0, start, end) - (end - start)) > (end - start) // 20:
        return True
    sizes = (size * (kind == ALLOCATE) for kind, _, size, _ in trace.since(first + places[0]))
    return max(itertools.islice(sizes, 2 * end - start - places[0] - _PHRASE)) < max(
        sizes, default=0
    )


def mark_steps(trace: Trace) -> None:
    """Does nothing if the trace has marks, or does not repeat."""
    if trace.steps:
        return
    first = max(0, len(trace) - _LAST_OPERATIONS)
    text = bytes(_letters(trace, first))
    places = _once_a_step(text)
    if not places or _are_layers(trace, text, first, places):
        return
    # A step ends where the least is live.
    one = itertools.islice(trace.since(first + places[-2]), places[-1] - places[-2] - 1)
    changes = (size if kind == ALLOCATE else -size for kind, _, size, _ in one)
    levels = list(itertools.accumulate(changes, initial=0))
    offset = first + levels.index(min(levels))
    trace.period = statistics.median_low(_distances(places))
    ends = [place + offset for place in [places[0] - trace.period, *places]]
    # The trace may stop just short of that point.
    trace.mark_steps(
        [min(end, len(trace)) for end in ends if 0 < end <= len(trace) + trace.period // 20]
    )
