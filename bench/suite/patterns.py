"""Patterns made to hurt allocators. Each is built from a seed, and repeats in steps."""

import random
from collections.abc import Callable

from .traces import ALLOCATE, FREE, Trace

KIB, MIB, GIB = 2**10, 2**20, 2**30


def _checkerboard(trace: Trace, size: int, total: int = 8 * GIB) -> None:
    count = total // size
    for index in range(count):
        trace.allocate(("board", index), size)
    for index in range(0, count, 2):
        trace.free(("board", index))


def _large_blocks(trace: Trace, steps: int, count: int) -> None:
    for _ in range(steps):
        for index in range(count):
            trace.allocate(index, 512 * MIB)
        for index in range(count):
            trace.free(index)
        trace.step()


def checkerboard(trace: Trace, steps: int) -> None:
    """Every other block of 50 MiB is freed, and then large ones are wanted."""
    _checkerboard(trace, 50 * MIB)
    _large_blocks(trace, steps, 8)


def fine_checkerboard(trace: Trace, steps: int) -> None:
    """The same with blocks smaller than a page."""
    _checkerboard(trace, 3 * MIB)
    _large_blocks(trace, steps, 8)


def survivors(trace: Trace, steps: int) -> None:
    """One small block in 32 stays, and so holds on to its page."""
    for index in range(4 * GIB // (256 * KIB)):
        trace.allocate(("small", index), 256 * KIB)
    for index in range(4 * GIB // (256 * KIB)):
        if index % 32:
            trace.free(("small", index))
    _large_blocks(trace, steps, 8)


def churn(trace: Trace, steps: int) -> None:
    """Over a checkerboard, 200 blocks of 100 to 1,000 MiB come and go in each step."""
    draw, slots = random.Random(0), 6
    _checkerboard(trace, 50 * MIB)
    for _ in range(steps):
        for _ in range(200):
            slot = draw.randrange(slots)
            if slot in trace:
                trace.free(slot)
            trace.allocate(slot, draw.randint(100 * MIB, 1000 * MIB))
        trace.step()


PATTERNS: dict[str, Callable[[Trace, int], None]] = {
    each.__name__: each for each in (checkerboard, fine_checkerboard, survivors, churn)
}


def crowded(original: Trace) -> Trace:
    """The same work among ten times the live blocks, with holes between them."""
    trace, draw = Trace(f"{original.name}, crowded"), random.Random(0)
    sizes = [size for kind, _, size, _ in original if kind == ALLOCATE and size <= 4 * MIB]
    extra = 10 * original.peak_blocks
    for index in range(extra):
        trace.allocate(("crowd", index), draw.choice(sizes))
    for index in range(0, extra, 10):
        trace.free(("crowd", index))
    for kind, slot, size, stream in original:
        if kind == ALLOCATE:
            trace.allocate(slot, size, stream)
        elif kind == FREE:
            trace.free(slot)
        else:
            trace.step()
    return trace
