"""The simulated GPU, from Python. docs/simulator.md describes it."""

import atexit

from .control import (
    BINARIES,
    CARDS,
    ROUTINGS,
    card_named,
    configure,
    counter,
    environment,
    fail,
    hazard,
    is_active,
    numerics_if,
    reset_peaks,
    small_values_if_simulated,
    with_benchmarks,
)
from .shutdown import wait_for_workers

__all__ = [
    "BINARIES",
    "CARDS",
    "ROUTINGS",
    "card_named",
    "configure",
    "counter",
    "environment",
    "fail",
    "hazard",
    "is_active",
    "numerics_if",
    "reset_peaks",
    "small_values_if_simulated",
    "with_benchmarks",
]

atexit.register(wait_for_workers)
